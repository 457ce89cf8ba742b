"""A run from start to finish."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from socrates_fast import backends
from socrates_fast.metrics import Report, evaluate
from socrates_fast.plots import history_plot, report_plots
from socrates_fast.predictions import save_predictions
from socrates_fast.runs.checkpoint import save_checkpoint
from socrates_fast.runs.folder import check_unused, fresh_folder, locked
from socrates_fast.runs.run import Run
from socrates_fast.storage import write_json
from socrates_fast.training.config import Config
from socrates_fast.training.data import Data, load_data
from socrates_fast.training.data.images import PixelRanges, UnreadableImage
from socrates_fast.training.data.survey import Extent, pixel_ranges, refuse_unreadable, survey
from socrates_fast.training.models import build_model, with_own_size
from socrates_fast.training.progress import Progress, preparing
from socrates_fast.training.recipes import configure, reconfigure
from socrates_fast.training.trainer import Diverged, Trainer
from socrates_fast.training.world import World, join


def train(
    out: str | Path | None = None, *, resume: bool = False, **settings: Any
) -> tuple[Run, Report] | None:
    """Train into the folder `out`, or a fresh one under runs/. `settings` are those of `Config`.

    Returns the run and its report on the test set, or None in the other processes of a distributed run.
    """
    folder = None if out is None else Path(out)
    if resume and folder is None:
        raise ValueError("--resume needs --out, the folder of the run")
    earlier = Run.open(folder) if folder and resume and (folder / "config.json").exists() else None
    config = reconfigure(earlier.config, **settings) if earlier else with_own_size(configure(**settings))

    with ExitStack() as lock:
        with join(config.device) as world:
            if earlier:
                world.from_first(lambda: lock.enter_context(locked(earlier.folder)))
            elif folder:
                world.from_first(lambda: check_unused(folder))
                if resume and world.rank == 0:
                    warnings.warn(f"{folder} holds no run yet, so a new one starts there", stacklevel=2)
            # A run that stopped before its first checkpoint starts afresh.
            begun = earlier if earlier and earlier.has_trained else None
            backend = backends.resolve(config.backend, torch.empty(0, device=world.device))
            data = world.in_turn(
                lambda: load_data(config, begun.classes, begun.shape[1:]) if begun else load_data(config)
            )
            with preparing(world):
                ranges, unreadable = world.from_first(lambda: _check_images(data, begun))
                data = data.read_with(ranges, unreadable)
                trainer = _build_trainer(config, data, world, fetch=not begun)
            run = Run.of(folder or world.from_first(lambda: fresh_folder(config)), config, data)
            run = replace(run, pixel_ranges=ranges, unreadable=unreadable)
            history = _restore(trainer, begun, run) if begun else []
            if not earlier:
                world.from_first(lambda: _take(run.folder, lock))
            world.from_first(lambda: _begin(run, history, backend, world))

            with Progress(
                config, data, run.folder, trainer.steps_per_epoch, len(history), backend, world
            ) as progress:
                _run_epochs(trainer, run, data, history, progress)
            logits = {
                name: trainer.predict(split).cpu() for name, split in data.splits.items() if name != "train"
            }
        return (run, _finish(run, data, logits, history)) if world.rank == 0 else None


def _run_epochs(trainer: Trainer, run: Run, data: Data, history: list[dict], progress: Progress) -> None:
    config = run.config
    world = trainer.world
    # With no validation set the curves show the test set. Nothing is chosen by either.
    watched = "val" if "val" in data.splits else "test"
    held_out = data.splits[watched].settle(world.device)
    for epoch in range(len(history), config.epochs):
        line: dict[str, Any] = {
            "epoch": epoch + 1,
            "lr": config.learning_rate(epoch),
            "train": None,
            "val": None,
        }
        try:
            line["train"] = trainer.train_epoch(epoch, progress.step)
            line[watched] = trainer.validate(held_out)
        except Diverged as error:
            raise Diverged(f"training diverged in epoch {epoch + 1}: {error}. Try a lower --lr") from None
        history.append(line)
        world.from_first(lambda: _record(trainer, run, history))
        progress.epoch(line, watched)


def _check_images(data: Data, begun: Run | None) -> tuple[PixelRanges, frozenset[str]]:
    """Read the files now, so that none fails after the training. Gives the ranges, and what to leave out."""
    found = survey(data.files(*(name for name in data.splits if name != "train" or begun is None)))
    errors = {str(path): error for path, error in found.items() if isinstance(error, UnreadableImage)}
    if begun is None:
        refuse_unreadable(list(errors.values()))
        return pixel_ranges(cast(Extent, found[path]) for path in data.files("train")), frozenset()
    # Removing such a file could move others between the splits, and the training so far would be lost.
    for error in errors.values():
        warnings.warn(f"{error}. It is left out", stacklevel=2)
    return begun.pixel_ranges, frozenset(errors)


def _build_trainer(config: Config, data: Data, world: World, *, fetch: bool = True) -> Trainer:
    torch.manual_seed(config.seed)
    torch.backends.cudnn.benchmark = True
    model = world.in_turn(lambda: build_model(config, data.shape, len(data.classes), fetch=fetch))
    model.fit_normalization(config.normalize, data.splits["train"])
    return Trainer(config, model, data.splits["train"], world)


def _restore(trainer: Trainer, earlier: Run, run: Run) -> list[dict]:
    """Load the checkpoint, and give the history up to it."""
    if (run.classes, run.splits["train"]) != (earlier.classes, earlier.splits["train"]):
        raise ValueError(
            f"the training set in {run.config.data} is not the one that {run.folder} began with; "
            "put back what was added, changed or removed"
        )
    checkpoint = earlier.checkpoint()
    history = checkpoint.record["history"]
    if len(history) > run.config.epochs:
        raise ValueError(f"{run.folder} has already trained for {len(history)} epochs, more than --epochs")
    if len(history) < run.config.epochs and run.selector_path.exists():
        raise ValueError(f"more training would void the threshold in {run.selector_path}; remove it first")
    trainer.restore(checkpoint)
    return history


def _take(folder: Path, lock: ExitStack) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lock.enter_context(locked(folder))
    # Loading the data may have taken long enough for another run to use the folder.
    check_unused(folder)


def _begin(run: Run, history: list[dict], backend: str, world: World) -> None:
    if len(history) < run.config.epochs:
        # What an earlier, shorter run predicted is no longer what the checkpoint predicts.
        for stale in (run.report_path, *map(run.predictions_path, run.splits)):
            stale.unlink(missing_ok=True)
    run.save(backend, world.device, world.size)
    run.write_history(history)


def _record(trainer: Trainer, run: Run, history: list[dict]) -> None:
    # The checkpoint holds the history too, so a kill between these two writes loses and doubles nothing.
    if len(history) % run.config.checkpoint_every == 0 or len(history) == run.config.epochs:
        record = {"run": run.identity(), "classes": run.classes, "history": history}
        save_checkpoint(run.checkpoint_path, trainer.checkpoint(record))
    run.write_history(history)


def _finish(run: Run, data: Data, logits: dict[str, torch.Tensor], history: list[dict]) -> Report:
    for name, values in logits.items():
        labels = data.splits[name].labels
        save_predictions(run.predictions_path(name), values, labels, idk=run.idk, classes=run.classes)
    backend: backends.Backend = "reference" if run.config.backend == "reference" else "auto"
    report = evaluate(
        logits["test"],
        data.splits["test"].labels,
        idk=run.idk,
        bins=run.config.bins,
        backend=backend,
        classes=run.classes,
    )
    report_plots(report, run.folder)
    history_plot({run.config.loss: history}, run.folder / "history.png")
    write_json(run.report_path, report.to_dict())
    return report
