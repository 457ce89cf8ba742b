"""An idk output for a Transformers model, and a `Trainer` with one of this package's losses."""

from socrates_fast.integrations.huggingface.models import add_idk_label
from socrates_fast.integrations.huggingface.state import FORMAT, STATE_FILE
from socrates_fast.integrations.huggingface.trainer import Criterion, SocratesTrainer

__all__ = ["FORMAT", "STATE_FILE", "Criterion", "SocratesTrainer", "add_idk_label"]
