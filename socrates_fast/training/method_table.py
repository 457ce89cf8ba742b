"""Every training method, in the order that `compare` shows them. Importing this imports no torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class MethodEntry:
    title: str
    criterion: str
    """The name of its class in `socrates_fast.losses`."""
    options: dict[str, str] = field(default_factory=dict)
    """For each keyword of the criterion, the setting that gives it."""
    constants: dict[str, float] = field(default_factory=dict)
    """The keywords that no setting gives."""
    idk: bool = False
    running_targets: bool = False
    has_warmup: bool = False
    warmup_divisor: int | None = None
    """The default warm-up is the epochs divided by this. The Socrates paper has 150 or 100 of 300."""
    contrast: bool = False
    """Whether CCL-SC's term is added to the criterion."""

    @property
    def settings(self) -> set[str]:
        """Those that it reads and some other method does not."""
        of_contrast = ("queue_size", "contrast_weight", "contrast_temperature", "encoder_momentum")
        return {*self.options.values(), *(of_contrast if self.contrast else ())}


METHODS = {
    "socrates": MethodEntry(
        "Socrates",
        "SocratesLoss",
        {"gamma": "gamma", "momentum": "target_momentum", "variant": "variant"},
        idk=True,
        running_targets=True,
        has_warmup=True,
    ),
    "sat": MethodEntry(
        "SAT",
        "SATLoss",
        {"momentum": "target_momentum"},
        idk=True,
        running_targets=True,
        has_warmup=True,
        warmup_divisor=2,
    ),
    "gamblers": MethodEntry(
        "Gamblers", "GamblersLoss", {"reward": "reward"}, idk=True, has_warmup=True, warmup_divisor=3
    ),
    "focal": MethodEntry("focal", "FocalLoss", {"gamma": "gamma"}),
    "ccl-sc": MethodEntry(
        "CCL-SC", "FocalLoss", constants={"gamma": 0.0}, has_warmup=True, warmup_divisor=2, contrast=True
    ),
    # Last, so that its row with a temperature shifts no other method's colour.
    "ce": MethodEntry("cross-entropy", "FocalLoss", constants={"gamma": 0.0}),
}
