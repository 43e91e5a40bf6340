import dataclasses
from dataclasses import dataclass, field
from typing import Any

from forebay._credentials import redacted
from forebay.errors import UsageError

TABLE_OPTIONS = ("target", "data_schema", "data_metadata", "data_features", "hidden_layers")
_CROP_OPTIONS = ("image_size", "min_area", "flip", "clip_length", "ten_crop", "crop")
IMAGE_OPTIONS = (*_CROP_OPTIONS, "augment", "mixup", "cutmix")


@dataclass(frozen=True)
class Job:
    """The options of `forebay train` that decide the weights. An unset one takes its default."""

    data_train: str
    data_eval: str | None = None
    eval_fraction: float | None = None
    label_map: dict[str, str] = field(default_factory=dict)
    model: str | None = None
    pretrained: bool | None = None
    weights: str | None = None
    label_smoothing: float | None = None
    batch_size: int = 0
    optimizer: str | None = None
    schedule: str = ""
    learning_rate: float | None = None
    weight_decay: float | None = None
    balanced: bool = False
    epoch_size: int | None = None
    shuffle: str | None = None
    seed: int = 0
    on_error: str = "raise"

    target: str | None = None
    data_schema: str | None = None
    data_metadata: str | None = None
    data_features: str | None = None
    hidden_layers: list[int] | None = None

    image_size: int | None = None
    min_area: float | None = None
    crop: str | None = None
    flip: bool | None = None
    clip_length: int | None = None
    ten_crop: bool | None = None
    augment: str | None = None
    mixup: float | None = None
    cutmix: float | None = None

    @property
    def paths(self) -> list[str]:
        return [self.data_train, *filter(None, [self.data_eval])]

    def refuse(self, names: tuple[str, ...], kind: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} does not apply to {kind}.")

    def described(self) -> dict[str, Any]:
        """Describe the job, except for a table's three files, which the task records by content."""
        paths = zip(("data_train", "data_eval"), map(redacted, self.paths), strict=False)
        values = (dataclasses.asdict(self) | dict(paths)).items()
        left_out = (*TABLE_OPTIONS[1:4], "on_error")
        return {name: value for name, value in values if value is not None and name not in left_out}


@dataclass(frozen=True)
class Resources:
    """The options of `forebay train` that may change when a run is resumed."""

    memory: str | None = None
    workers: int | None = None
    device: str | None = None
    eval_batch_size: int | None = None
    cache_dir: str | None = None
    disk: str | None = None
