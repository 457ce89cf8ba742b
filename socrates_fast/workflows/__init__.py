"""A user's whole job on a run or a predictions file. Each function does what one command does.

Exports are lazy, so that a job on a file does not wait for torchvision.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from socrates_fast.workflows.compare.files import FileComparison as FileComparison
    from socrates_fast.workflows.compare.files import compare_files as compare_files
    from socrates_fast.workflows.decisions import Decisions as Decisions
    from socrates_fast.workflows.decisions import apply_selector as apply_selector
    from socrates_fast.workflows.evaluation import Evaluation as Evaluation
    from socrates_fast.workflows.evaluation import evaluate as evaluate
    from socrates_fast.workflows.thresholds import Thresholding as Thresholding
    from socrates_fast.workflows.thresholds import threshold as threshold
    from socrates_fast.workflows.training import Epoch as Epoch
    from socrates_fast.workflows.training import train as train

_EXPORTS = {
    "training": ["train", "Epoch"],
    "evaluation": ["evaluate", "Evaluation"],
    "thresholds": ["threshold", "Thresholding"],
    "decisions": ["apply_selector", "Decisions"],
    "compare.files": ["compare_files", "FileComparison"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*_MODULE_OF]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
