"""Transformers models with a fused head, an idk output and this package's losses."""

from socrates_fast.integrations.huggingface.answers import answer_confidence
from socrates_fast.integrations.huggingface.fusion import FusedHead, fuse_head
from socrates_fast.integrations.huggingface.models import add_idk_label
from socrates_fast.integrations.huggingface.state import FORMAT as FORMAT
from socrates_fast.integrations.huggingface.state import STATE_FILE as STATE_FILE
from socrates_fast.integrations.huggingface.trainer import SocratesTrainer
from socrates_fast.losses.criterion import Criterion as Criterion

__all__ = ["FusedHead", "SocratesTrainer", "add_idk_label", "answer_confidence", "fuse_head"]
