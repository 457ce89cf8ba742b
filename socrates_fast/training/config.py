"""Every setting of a run, declared once: its type, default, range and the help of its flag."""

# `_setting` returns a dataclass field, which ruff cannot see.
# ruff: noqa: RUF009

import math
from dataclasses import KW_ONLY, dataclass, field, fields
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from socrates_fast.training.method_table import METHODS, MethodEntry

if TYPE_CHECKING:
    Loss = str
else:
    Loss = Literal[tuple(METHODS)]
Recipe = Literal["default", "noisy-labels", "socrates-paper", "gap-vgg16", "gap-efficientnet"]

NAMED_DATA = ("digits", "cifar10", "cifar100", "svhn", "food101", "fashion-mnist")
MAX_SIDE = 2048
# The settings that matter only where another setting has one of some values.
ONLY_WITH = {
    **{
        name: ("loss", [loss for loss, other in METHODS.items() if name in other.settings])
        for method in METHODS.values()
        for name in method.settings
    },
    **dict.fromkeys(["lr_decay", "lr_step"], ("schedule", ["step"])),
    **dict.fromkeys(["momentum", "nesterov"], ("optimizer", ["sgd"])),
    "tune_fraction": ("keep", ["best"]),
}


def _setting(
    default: Any, group: str, text: str, low: float = 0, high: float = math.inf, *, free: bool = False
) -> Any:
    """A number must lie in [low, high]. A `free` setting may change when a run is resumed."""
    return field(default=default, metadata={"group": group, "help": text, "range": (low, high), "free": free})


@dataclass(frozen=True)
class Config:
    """The settings of a run. `recipes.configure` fills them from a recipe."""

    recipe: Recipe = _setting("default", "Run", "A named set of settings; any flag overrides it.")
    seed: int = _setting(0, "Run", "Seeds the weights, batch order, augmentation and dropout.", 0, 2**32)
    bins: int = _setting(15, "Run", "Calibration bins.", 1, 1000)
    checkpoint_every: int = _setting(1, "Run", "Epochs between checkpoints.", 1, free=True)

    data: str = _setting(
        "digits", "Data", f"{', '.join(NAMED_DATA)}, an image folder or an .npz file.", free=True
    )
    data_dir: str = _setting("data", "Data", "Where named data sets are kept.", free=True)
    download: bool = _setting(True, "Data", "Download a missing data set or pretrained weights.", free=True)
    image_size: int | None = _setting(None, "Data", "Resize to a square of this side.", 4, MAX_SIDE)
    val_fraction: float = _setting(0.1, "Data", "Share of the training set held out to validate.", 0, 0.9)
    extra_test: tuple[str, ...] = _setting(
        (), "Data", "A further test set: CIFAR-C .npy, its folder, images or .npz. Repeatable.", free=True
    )
    normalize: Literal["data", "symmetric", "imagenet", "weights"] = _setting(
        "data",
        "Data",
        "By the training set's statistics, to [-1, 1], as for ImageNet, or as the weights were.",
    )
    shift: int | None = _setting(None, "Data", "Largest random shift in pixels: side / 8, at most 4.")
    flip: bool = _setting(False, "Data", "Mirror half of the images.")
    rotate: float = _setting(0.0, "Data", "Largest random rotation in degrees.", 0, 180)
    shear: float = _setting(0.0, "Data", "Largest random shear in degrees.", 0, 60)

    model: str = _setting(
        "small-cnn", "Method", "small-cnn, deep-cnn, vgg16, a torchvision name or timm:NAME."
    )
    pretrained: bool = _setting(False, "Method", "Start from the model's published weights.")
    loss: Loss = _setting("socrates", "Method", "The training method.")
    variant: Literal["paper", "authors"] = _setting(
        "paper", "Method", "Socrates as in the paper, or as in its authors' code."
    )
    warmup_epochs: int = _setting(
        0, "Method", "Epochs before the full loss: half for sat and ccl-sc, a third for gamblers, else 0."
    )
    gamma: float = _setting(2.0, "Method", "Focal exponent of socrates and focal.")
    target_momentum: float = _setting(0.9, "Method", "Momentum of the running targets.", 0, 1)
    reward: float = _setting(2.2, "Method", "Reward of gamblers.")
    queue_size: int = _setting(300, "Method", "Length of each ccl-sc queue.", 1, 2**20)
    contrast_weight: float = _setting(1.0, "Method", "Weight of the ccl-sc term.")
    contrast_temperature: float = _setting(0.5, "Method", "Temperature of the ccl-sc term.", 1e-3)
    encoder_momentum: float = _setting(0.999, "Method", "Momentum of ccl-sc's copy of the model.", 0, 1)

    epochs: int = _setting(30, "Optimiser", "Passes over the training set.", 1, free=True)
    batch_size: int = _setting(128, "Optimiser", "Images in a step, over all processes.", 2)
    lr: float = _setting(0.1, "Optimiser", "Initial learning rate.", 0, 1e30)
    momentum: float = _setting(0.9, "Optimiser", "Momentum of SGD.", 0, 1)
    nesterov: bool = _setting(False, "Optimiser", "Use Nesterov momentum.")
    weight_decay: float = _setting(5e-4, "Optimiser", "On every parameter: L2 for SGD, decoupled for AdamW.")
    schedule: Literal["cosine", "step"] = _setting("cosine", "Optimiser", "How the learning rate falls.")
    lr_decay: float = _setting(0.5, "Optimiser", "Factor of the step schedule.", 0, 1)
    lr_step: int = _setting(25, "Optimiser", "Epochs between the steps of that schedule.", 1)

    device: str = _setting("auto", "Speed", "auto, cpu, cuda, cuda:N or mps.", free=True)
    backend: Literal["auto", "triton", "cpu", "reference"] = _setting(
        "auto", "Speed", "The kernels of the loss and the metrics.", free=True
    )
    precision: Literal["fp32", "bf16", "fp16"] = _setting("fp32", "Speed", "Precision of training steps.")
    channels_last: bool = _setting(True, "Speed", "Keep activations channels-last.", free=True)
    compile: bool = _setting(False, "Speed", "Pass the model through torch.compile.", free=True)
    cuda_graph: bool = _setting(False, "Speed", "Replay each step as a CUDA graph.", free=True)
    workers: int = _setting(2, "Speed", "Processes that decode large images.", 0, 256, free=True)

    # The order above is released. Later settings are keywords, and stand here whatever their group.
    _: KW_ONLY
    split_by: Literal["name", "position"] = _setting(
        "name", "Data", "Hold out image files by a hash of their name, or by their place in the folder."
    )
    label_noise: float = _setting(0.0, "Data", "Flip this share of the training labels, by the seed.", 0, 1)
    mixup: float = _setting(
        0.0, "Data", "Blend pairs of images and labels by Beta(this, this); try 0.2.", 0, 100
    )
    label_smoothing: float = _setting(
        0.0, "Method", "Spread this share of a label over all classes.", 0, 0.99
    )
    balance: bool = _setting(False, "Method", "Weigh each class by the inverse of its frequency.")
    weights: str | None = _setting(None, "Method", "Start from this run, or this file of weights.")
    optimizer: Literal["sgd", "adamw"] = _setting("sgd", "Optimiser", "adamw has its own default --lr.")
    average: bool = _setting(False, "Optimiser", "End with a moving average of the weights.")
    keep: Literal["last", "best"] = _setting("last", "Run", "The epoch whose model the run ends with.")
    tune_fraction: float = _setting(
        0.1, "Run", "Share of the training set held out to choose the best epoch.", 0.001, 0.9
    )
    tensorboard: bool = _setting(False, "Run", "Write the curves for TensorBoard too.", free=True)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if not _is_a(value, setting.type):
                raise ValueError(f"{flag(setting.name)} cannot be {value!r}; see socrates-fast train --help")
            low, high = setting.metadata["range"]
            if type(value) in (int, float) and not (low <= value <= high and value < math.inf):
                wanted = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise ValueError(f"{flag(setting.name)} is {value}, and must be {wanted}")
        if self.normalize == "weights" and not (self.pretrained or self.weights):
            raise ValueError("--normalize weights needs --pretrained or --weights")
        if self.mixup and self.method.contrast:
            raise ValueError(f"--loss {self.loss} needs one label for each image; drop --mixup")
        if self.nesterov and not self.momentum:
            raise ValueError("--nesterov needs a --momentum above 0")
        if self.warmup_epochs and not self.method.has_warmup:
            raise ValueError(f"--loss {self.loss} has no warm-up; drop --warmup-epochs")
        if self.warmup_epochs >= self.epochs:
            raise ValueError(
                f"--warmup-epochs {self.warmup_epochs} leaves none of the {self.epochs} epochs to {self.loss}"
            )

    @property
    def method(self) -> MethodEntry:
        return METHODS[self.loss]

    @property
    def idk(self) -> bool:
        """Whether the model has an "I don't know" output."""
        return self.method.idk

    def learning_rate(self, epoch: int) -> float:
        """The rate throughout an epoch, counted from 0."""
        if self.schedule == "step":
            return self.lr * self.lr_decay ** (epoch // self.lr_step)
        return self.lr * (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def reads(self, name: str) -> bool:
        """Whether a setting has any effect beside the others."""
        if name not in ONLY_WITH:
            return True
        other, values = ONLY_WITH[name]
        return getattr(self, other) in values

    def fixed(self) -> dict[str, Any]:
        """The settings that cannot change within a run."""
        return {s.name: getattr(self, s.name) for s in fields(self) if not s.metadata["free"]}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _is_a(value: Any, kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if get_origin(kind) is tuple:
        return isinstance(value, tuple) and all(isinstance(item, str) for item in value)
    if isinstance(kind, UnionType):
        return type(value) in get_args(kind)
    return type(value) is kind or (kind is float and type(value) is int)
