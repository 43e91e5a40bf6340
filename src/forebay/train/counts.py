import math
from dataclasses import dataclass, field


@dataclass
class Counts:
    """The training loop's progress, as a checkpoint stores it."""

    step: int = 0
    samples: int = 0
    seconds: float = 0.0
    evaluated_step: int = 0
    evaluation_seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    least_loss: float = math.inf
    evaluations_since: int = 0
    """The evaluations since the loss last fell."""
    ended_early: list[float] = field(default_factory=list)
    """If the run ended early, the epochs and steps that it was meant to take."""

    def is_finished(self, done: float, epochs: float | None, max_steps: float | None) -> bool:
        """`done` is in epochs. A run that ended early goes on if it is given another length."""
        length = [epochs or math.inf, max_steps or math.inf]
        return done >= length[0] or self.step >= length[1] or self.ended_early == length
