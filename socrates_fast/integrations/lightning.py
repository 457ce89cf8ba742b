"""A Lightning callback that gives the losses their epoch and keeps their running targets right."""

import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from socrates_fast.losses import GamblersLoss, SATLoss, SocratesLoss


class SocratesCallback(Callback):
    """Looks after every `SocratesLoss`, `SATLoss` and `GamblersLoss` that is part of the LightningModule.

    It calls `set_epoch`, and merges the ranks' running targets after each epoch and into each checkpoint,
    also one taken within an epoch. The targets are saved and restored with the module's own state.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not _losses(pl_module):
            raise ValueError(
                f"SocratesCallback found no SocratesLoss, SATLoss or GamblersLoss in "
                f"{type(pl_module).__name__}; make the loss an attribute of the module"
            )
        # Lightning takes the state_dict before any hook can sync. `on_save_checkpoint` then mends it.
        warnings.filterwarnings("ignore", "this state_dict holds only this rank's updates")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Not `on_train_epoch_start`, which Lightning skips after a resume from an epoch's last step.
        if batch_idx == 0:
            for criterion in _losses(pl_module):
                criterion.set_epoch(trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _sync(pl_module)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # Every rank gets here, and the checkpoint shares the targets' memory.
        _sync(pl_module)


def _losses(module: LightningModule) -> list[SocratesLoss | SATLoss | GamblersLoss]:
    return [part for part in module.modules() if isinstance(part, SocratesLoss | SATLoss | GamblersLoss)]


def _sync(module: LightningModule) -> None:
    for criterion in _losses(module):
        criterion.sync()
