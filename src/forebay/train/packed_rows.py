"""Keeps apart the samples that share a row of tokens, or refuses the model.

In a packed row, only `position_ids` show where a sample begins. transformers reads the boundaries
from them if it has no cache and no `attention_mask`. Other models carry a state along the row, take
their positions from the columns, or attend to the whole row, and nothing in their interface says
so. So the model is tried: a few tokens go through it twice, as two samples to a row and as one, and
each token must get the same output both times. The inputs of its linear layers are compared too,
since in an untrained model, small or zero weights can hide the mixing from the output.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from forebay.errors import UsageError
from forebay.train.modes import evaluating, generators_kept
from forebay.train.signatures import Signature, unwrapped
from forebay.train.tensors import IGNORED, device_of
from forebay.train.tracing import tensors_in

_LENGTH, _TOKENS, _FEATURES = 8, 32, 64
_INNER_FACTOR, _MOST_INNER_TOLERANCE = 100, 0.1
"""Inner values may be noisier than the output, but where samples are mixed they change greatly."""
_LEAST_TOLERANCE, _ROUNDINGS = 1e-4, 8
_BFLOAT16_EPSILON, _TF32_EPSILON = 2.0**-7, 2.0**-10

Scores = Callable[[dict[str, Any]], Any]
"""Calls the model with a batch's fields, and returns its logits, or else its whole output."""


class Separation:
    """Runs one model on packed rows."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.keywords = {"use_cache": False} if "use_cache" in Signature.of(model).names else {}
        """What the model must be given beside a batch's fields."""
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = {id(each): each for each in configs if hasattr(each, "use_cache")}
        self._rows_checked = 0

    @contextlib.contextmanager
    def uncached(self) -> Iterator[None]:
        """Turn off the caches of any inner transformers models that `keywords` cannot reach."""
        configs: Any = () if self.keywords else self._configs.values()
        with contextlib.ExitStack() as stack:
            for config in configs:
                if config.use_cache:
                    stack.callback(setattr, config, "use_cache", config.use_cache)
                    config.use_cache = False
            yield

    def check(self, call: Scores, rows: int, width: int) -> None:
        """Raise unless the model keeps samples apart in batches of this shape."""
        # FlashAttention looks for boundaries only in a batch of one row.
        rows, length = min(rows, 2), min(width // 2, _LENGTH)
        if rows <= self._rows_checked or not length:
            return
        ids = self._tokens(2 * rows, length)
        positions = torch.arange(length, device=ids.device).repeat(2 * rows, 1)
        labels = ids.masked_fill(positions == 0, IGNORED)
        alone = {"input_ids": ids, "labels": labels, "position_ids": positions}
        required = Signature.of(self._model).required
        if "input_ids" in required:  # Samples may have further fields with a value for each token.
            alone = {name: torch.ones_like(ids) for name in required} | alone
        packed = {name: field.reshape(rows, -1).clone() for name, field in alone.items()}
        with (
            generators_kept(ids.device),
            evaluating(self._model, "float32"),
            self.uncached(),
            _Precision() as precision,
        ):
            runs = [_Run(self._model, call, fields) for fields in (packed, alone)]
        outer, inner = _changes(runs[0], runs[1], rows, length)
        name = type(unwrapped(self._model)).__name__
        if outer is None:
            raise UsageError(
                f"{name} gives no output for each token, so forebay cannot check that it keeps "
                "apart the samples of a packed row.\nGive the loader max_tokens= in place of "
                "pack_to=, or let the model return its logits."
            )
        tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * precision.epsilon)
        if outer > tolerance or inner > min(_INNER_FACTOR * tolerance, _MOST_INNER_TOLERANCE):
            raise UsageError(
                f"{name} does not keep apart the samples of a packed row: a sample's values "
                "change when another is beside it. The model would have to take each sample's "
                "start and positions from position_ids, which state-space layers, convolutions "
                "and ALiBi do not, and FlashAttention does only in a batch of one row.\n"
                "Give the loader max_tokens= in place of pack_to=."
            )
        self._rows_checked = rows

    def _tokens(self, samples: int, length: int) -> Tensor:
        """Draw tokens that every embedding of the model has."""
        tables = (each for each in self._model.modules() if isinstance(each, nn.Embedding))
        count = min((table.num_embeddings for table in tables), default=2)
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(min(max(count, 2), _TOKENS), (samples, length), generator=generator)
        return ids.to(device_of(self._model))


class _Precision(TorchFunctionMode):
    """Notes the coarsest type that a model computes in. It may cast its weights and its output."""

    epsilon = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is Tensor and result.is_floating_point():
            epsilon = min(torch.finfo(result.dtype).eps, _BFLOAT16_EPSILON)
            self.epsilon = max(self.epsilon, epsilon, _TF32_EPSILON * result.is_cuda)
        return result


class _Run:
    """What one call of the model shows of each token."""

    def __init__(self, model: nn.Module, call: Scores, fields: dict[str, Any]) -> None:
        self.last: Tensor | None = None
        """The output of the last layer with weights, for a model that returns only its loss."""
        self.inner: dict[nn.Module, Tensor] = {}
        """The first features of each linear layer's input."""
        with contextlib.ExitStack() as hooks:
            for layer in model.modules():
                has_weights = layer._parameters and not layer._modules
                if has_weights and not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(self._note))
            self.outputs = [tensor for tensor in tensors_in(call(fields)) if tensor.ndim > 1]

    def _note(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if not (isinstance(output, Tensor) and output.ndim > 1 and output.numel()):
            return
        self.last, given = output, inputs[0] if inputs else None
        is_linear = getattr(layer._parameters.get("weight"), "ndim", 0) == 2
        if is_linear and isinstance(given, Tensor) and given.is_floating_point() and given.ndim > 2:
            self.inner[layer] = given[..., :_FEATURES].clone()


def _changes(packed: _Run, alone: _Run, rows: int, length: int) -> tuple[float | None, float]:
    """Return the change in the output, if it can be compared, and the largest one inside."""

    def measured(pairs: list[tuple[Any, Any]]) -> list[float]:
        return [_change(*pair) for both in pairs if (pair := _aligned(*both, rows, length))]

    ends = [*zip(packed.outputs[:1], alone.outputs[:1], strict=False), (packed.last, alone.last)]
    inner = [(given, alone.inner.get(layer)) for layer, given in packed.inner.items()]
    return next(iter(measured(ends)), None), max(measured(inner), default=0)


def _aligned(packed: Any, alone: Any, rows: int, length: int) -> tuple[Tensor, Tensor] | None:
    """Bring the tokens of two tensors into the same order, whichever axes hold them."""
    if packed is None or alone is None or packed.ndim != alone.ndim:
        return None
    sizes = list(zip(packed.shape, alone.shape, strict=True))
    axes = {pair: axis for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
    if not axes:  # The model has flattened its rows.
        return packed, alone
    for kept in (length, length - 1):  # A causal model may leave out each row's last token.
        order = [(rows, 2 * rows), (length + kept, kept)]
        if axes.keys() == set(order):
            moved = [axes[pair] for pair in order]
            packed, alone = packed.movedim(moved, [0, 1]), alone.movedim(moved, [0, 1])
            return torch.stack([packed[:, :kept], packed[:, length:]], 1).flatten(0, 1), alone
    return None


def _change(packed: Tensor, alone: Tensor) -> float:
    """The difference of two tensors, relative to how much the second varies."""
    packed, alone = (each.float().nan_to_num(0, 0, 0) for each in (packed, alone))
    # An offset that all values share says nothing, but it does coarsen their rounding.
    scale = (alone - alone.mean()).norm() + alone.norm() / _ROUNDINGS
    return float((packed - alone).norm() / scale.clamp(min=1e-30))
