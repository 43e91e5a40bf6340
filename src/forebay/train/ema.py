import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

_STATISTICS = ("running_mean", "running_var")


class MovingAverage:
    """The exponential moving average of trained weights and BatchNorm statistics."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._share = 1 - decay
        self._named = {
            name: tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if isinstance(tensor, Tensor) and (tensor.requires_grad or name.endswith(_STATISTICS))
        }
        self._live = list({id(tensor): tensor for tensor in self._named.values()}.values())
        self._means = [
            tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
            for tensor in self._live
        ]

    @torch.no_grad()
    def update(self) -> None:
        live = [now.to(mean.dtype) for now, mean in zip(self._live, self._means, strict=True)]
        torch._foreach_lerp_(self._means, live, self._share)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Swap the averaged weights into the model for the length of the block."""
        kept = [tensor.detach().clone() for tensor in self._live]
        _copy(self._live, self._means)
        try:
            yield
        finally:
            _copy(self._live, kept)

    def state_dict(self) -> dict[str, Tensor]:
        means = dict(zip(map(id, self._live), self._means, strict=True))
        return {name: means[id(tensor)] for name, tensor in self._named.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        means = self.state_dict()
        _copy(list(means.values()), [state[name] for name in means])


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
