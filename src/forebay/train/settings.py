"""How a run goes, whatever it trains."""

from dataclasses import dataclass

from forebay._system.options import choice, real, whole
from forebay._system.sizes import Size
from forebay.errors import UsageError

PRECISIONS = ("float32", "bfloat16", "float16")
DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class Settings:
    """`fb.fit` describes each. At least one of `epochs` and `max_steps` is set before a run."""

    epochs: int | None = None
    max_steps: int | None = None
    accumulate: int = 1
    precision: str = "float32"
    eval_interval_steps: int | None = None
    log_interval_steps: int = 100
    checkpoint_interval_steps: int | None = None
    checkpoint_interval_secs: float = 300.0
    keep_checkpoints: int = 3
    tensorboard: bool = False
    offload: Size | None = None
    offload_weights: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        counts = ["accumulate", "log_interval_steps", "keep_checkpoints"]
        for name in (
            "epochs",
            "max_steps",
            "eval_interval_steps",
            "checkpoint_interval_steps",
            *counts,
        ):
            if name in counts or getattr(self, name) is not None:
                object.__setattr__(self, name, whole(name, getattr(self, name), 1))
        real("checkpoint_interval_secs", self.checkpoint_interval_secs, 0)
        choice("precision", self.precision, PRECISIONS)
        if self.offload_weights and self.offload is None:
            raise UsageError('Offloaded weights need a budget, such as offload="2GB".')
