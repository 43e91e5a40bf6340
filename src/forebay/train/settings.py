from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from forebay._system.options import check_int, choice, real
from forebay._system.sizes import Size
from forebay.errors import UsageError

PRECISIONS = ("float32", "bfloat16", "float16")
DEFAULT_EPOCHS = 10


@dataclass(frozen=True)
class Settings:
    """The options of the loop, as `fb.fit` documents them. A run needs `epochs` or `max_steps`."""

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
    clip_grad_norm: float | None = None
    warmup_steps: int = 0
    ema: float | None = None
    on_eval: Callable[[int, dict[str, float]], object] | None = None
    patience: int | None = None
    """End after so many evaluations with no lower loss, and keep the average that had the least."""
    quiet: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Settings":
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def __post_init__(self) -> None:
        counts = ["accumulate", "log_interval_steps", "keep_checkpoints"]
        optional = ["epochs", "max_steps", "eval_interval_steps", "checkpoint_interval_steps"]
        for name in optional + counts:
            if name in counts or getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), 1))
        real("checkpoint_interval_secs", self.checkpoint_interval_secs, 0)
        choice("precision", self.precision, PRECISIONS)
        if self.offload_weights and self.offload is None:
            raise UsageError('Offloaded weights need a budget, such as offload="2GB".')
        check_int("warmup_steps", self.warmup_steps, 0)
        if self.clip_grad_norm is not None and not real("clip_grad_norm", self.clip_grad_norm, 0):
            raise UsageError("clip_grad_norm must be above 0. Leave it out for no clipping.")
        if self.ema is not None and real("ema", self.ema, 0, 1) == 1:
            raise UsageError("ema is a decay, which must be below 1, such as 0.999.")
        if self.on_eval is not None and not callable(self.on_eval):
            raise UsageError(f"on_eval must be a function, not {self.on_eval!r:.60}.")

    def described(self) -> dict[str, object]:
        """The settings that decide the weights. One that is turned off is `None`."""
        values = vars(self)
        job = {name: values[name] for name in ("epochs", "max_steps", "accumulate", "precision")}
        optional = "clip_grad_norm", "warmup_steps", "ema"
        return job | {name: float(values[name] or 0) or None for name in optional}
