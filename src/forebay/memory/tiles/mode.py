"""Watch the functions that a forward pass calls, to start tiles and to learn what it needs."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode

from forebay.memory.keywords import all_keywords
from forebay.memory.tiles.catalogue import STARTING_RULES, by_rule
from forebay.memory.tiles.tensor import TiledTensor
from forebay.memory.tiles.tiler import Tiler

# Older versions of torch lack this, and hide the calls inside their Python functions from a mode.
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)


class TilingMode(TorchFunctionMode):
    """While it is active, a product that is too large for the budget returns a tiled tensor.

    `tiler_for` is given a tensor, since the first one on a GPU may still choose the pool.
    """

    def __init__(self, tiler_for: Callable[[Tensor], Tiler]) -> None:
        super().__init__()
        self._tiler_for = tiler_for
        _watch_checkpoints()
        _keep_from_compiler()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        """Leave torch's stack of modes as it was, wherever Ctrl-C has struck.

        During each call, a generator of torch's takes the mode off the stack. An interrupt can lose
        the mode there, or strand that generator in the traceback, to put the mode back much later.
        """
        for frame, _ in traceback.walk_tb(trace):
            if frame.f_code.co_filename == contextlib.__file__:
                with contextlib.suppress(RuntimeError):  # The frame is still running.
                    frame.clear()
        if torch.overrides._get_current_function_mode() is self:
            super().__exit__(kind, error, trace)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        kwargs = all_keywords(func, kwargs)
        result, first = NotImplemented, args[0] if args else None
        if func in STARTING_RULES and isinstance(first, Tensor):
            tiler = self._tiler_for(first)
            was_watched, tiler.is_watched = tiler.is_watched, True
            try:
                result = by_rule(tiler, func, args, kwargs)
            finally:
                tiler.is_watched = was_watched
        elif func is Tensor.backward and isinstance(first, Tensor):
            func(*args, **kwargs)  # type: ignore[no-untyped-call]
            self._tiler_for(first).share.is_after_backward = True
            return None
        elif func is torch.nn.functional.multi_head_attention_forward and _REDISPATCH:
            with self:
                return _REDISPATCH(func, types, args, kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
        if type(result) is Tensor:
            self._note(func, args, result)
        return result

    def _note(self, func: Any, args: Sequence[Any], result: Tensor) -> None:
        if (name := getattr(func, "__name__", "an operator")) != "__get__":
            with torch._C.DisableTorchFunction():
                self._tiler_for(result).share.note(name.strip("_"), args, result)

    def repeated(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that runs under this mode, wherever it is called from."""

        def run(*args: Any, **kwargs: Any) -> Any:
            with torch._C._EnableTorchFunction(), self:
                return function(*args, **kwargs)

        return run


def _tiled_as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    if not torch.compiler.is_compiling():
        for mode in torch.overrides._get_current_function_mode_stack():
            if isinstance(mode, TilingMode):
                return mode.repeated(function)
    return function


@functools.cache
def _watch_checkpoints() -> None:
    """Make `torch.utils.checkpoint` recompute a function in tiles if it first ran in tiles.

    Backward runs under no mode, and would otherwise save other tensors than the forward pass did.
    torch has no hook for either of its two forms of checkpointing.
    """
    frame: Any = torch.utils.checkpoint._CheckpointFrame
    reentrant: Any = torch.utils.checkpoint.CheckpointFunction
    make_frame, forward = frame.__init__, reentrant.forward

    @functools.wraps(make_frame)
    def init(self: Any, recompute: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        make_frame(self, _tiled_as_now(recompute), *args, **kwargs)

    @functools.wraps(forward)
    def run_forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        result = forward(ctx, function, *args)
        ctx.run_function = _tiled_as_now(function)
        return result

    frame.__init__, reentrant.forward = init, staticmethod(run_forward)


@functools.cache
def _keep_from_compiler() -> None:
    """Where a compiled model falls back to Python, torch would compile these handlers themselves,
    and then take one function that they are given for another."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for handler in TilingMode.__torch_function__, TiledTensor.__torch_function__:
        frames.set_code_exec_strategy(handler.__code__, skip)
