"""A tensor that stands for a formula, and that gets memory only if an operator needs it whole."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from forebay.memory.keywords import all_keywords
from forebay.memory.layouts import Strided
from forebay.memory.schemas import schema_of
from forebay.memory.tiles.evaluation import evaluate, link
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.nodes import Operand, Use
from forebay.memory.tiles.tiler import CannotTile, Tiler
from forebay.memory.unbacked import Unbacked, on_meta, watch_data_assignments

# A view of at most this share of its storage is computed by itself, and not with all the rest.
_SMALL_SHARE = 4
_VIEW_GRADIENTS = tuple(
    f"{name}Backward"
    for name in (
        *("View", "UnsafeView", "ReshapeAlias", "Alias", "AsStrided", "Slice", "Select", "Split"),
        *(
            "SplitWithSizes",
            "Unbind",
            "Squeeze",
            "Unsqueeze",
            "Transpose",
            "Permute",
            "T",
            "Expand",
        ),
    )
)


class TiledStorage:
    """The elements that a tiled tensor shares with its views: a `formula`, or else `values`."""

    def __init__(self, tiler: Tiler, formula: Formula, dtype: torch.dtype) -> None:
        self.tiler, self.dtype = tiler, dtype
        self.formula: Formula | None = formula
        self.node = formula.node
        """Outlives the formula, since earlier uses still pass the tensor's gradient by."""
        self.values: Tensor | None = None
        self.count = formula.rows * formula.node.columns
        self.row_numbers: dict[Any, Tensor] = {}
        """The rows of its views. Equal views share them, so their tiles are computed once."""

    def whole(self, operator: str) -> Tensor:
        """Compute all elements, and keep them from now on."""
        if self.values is None:
            assert self.formula is not None
            self.tiler.note_whole(operator, self.count * self.dtype.itemsize)
            with torch.inference_mode(False), torch.no_grad():
                self.values = evaluate(self.tiler, self.formula)
            self.tiler.share.note(operator, (), self.values)
            self.formula = None
        return self.values


class TiledTensor(Unbacked):
    """An activation that is computed a tile at a time when it is used."""

    source: TiledStorage

    def __new__(cls, source: TiledStorage, place: Strided) -> Self:
        dtype, shape, strides, offset, *_ = place
        device, nbytes = source.tiler.core.tiers.device, source.count * source.dtype.itemsize
        self: Self = cls._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=device, storage_size=nbytes
        )
        torch._C._set_throw_on_mutable_data_ptr(self)
        place.set_flags(self)
        self.source = source
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = all_keywords(func, kwargs)
        tensor = args[0] if args and isinstance(args[0], cls) else tiled_among(args, kwargs)[0]
        return tensor.source.tiler.call(tensor.source.tiler, func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return _dispatch(func, args, kwargs or {})

    def ordinary_alias(self) -> Tensor:
        return _place_in(self.source.whole("an alias"), self)


def tiled_among(*values: Any) -> list[TiledTensor]:
    return [value for value in tree_leaves(values) if isinstance(value, TiledTensor)]


def replace_tiled(value: Any, change: Any) -> Any:
    """Apply `change` to the tiled tensors in a call's arguments."""
    if type(value) in (list, tuple):
        return type(value)(replace_tiled(each, change) for each in value)
    if type(value) is dict:
        return {name: replace_tiled(each, change) for name, each in value.items()}
    return change(value) if isinstance(value, TiledTensor) else value


def is_deferred(value: Any) -> bool:
    """Return whether a value is a tiled tensor that has not been made whole."""
    return isinstance(value, TiledTensor) and value.source.formula is not None


def is_small(tensor: TiledTensor) -> bool:
    source = tensor.source
    is_part = tensor.numel() * _SMALL_SHARE <= source.count
    return is_part and tensor.nbytes <= source.tiler.largest_whole


def defer(tiler: Tiler, formula: Formula, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tiled tensor for a formula."""
    watch_data_assignments()
    source = TiledStorage(tiler, _kept(formula), dtype)
    place = Strided.of(torch.empty(shape, dtype=dtype, device="meta"))
    return link(tiler, formula, lambda: TiledTensor(source, place))


def overwrite(tensor: TiledTensor, formula: Formula) -> Tensor:
    """Give all of a tiled tensor's storage a new formula, as an operator in place does."""
    result = link(tensor.source.tiler, formula, lambda: tensor, tensor)
    tensor.source.formula, tensor.source.node = _kept(formula), formula.node
    return result


def _kept(formula: Formula) -> Formula:
    formula.stamp()
    return formula if torch.is_grad_enabled() else formula.detached()


def column_axis(tensor: Tensor) -> int:
    """Return the axis of a tiled tensor's view that runs along its formula's columns."""
    axes = [axis for axis, side in enumerate(tensor.shape) if side > 1 and tensor.stride(axis) == 1]
    if not (axes and is_deferred(tensor)):
        raise CannotTile
    return axes[0]


def formula_of(tensor: Tensor, picked: Tensor | None = None) -> Formula:
    """Return a view of a tiled tensor as a matrix, or only its rows with the numbers `picked`."""
    if not isinstance(tensor, TiledTensor) or (whole := tensor.source.formula) is None:
        raise CannotTile
    numbers, first_column = _locate(tensor, whole)
    rows, columns = tensor.shape[:-1].numel(), tensor.shape[-1]
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    passes = is_recorded and _is_plain_view(tensor, whole)
    edge = Operand((rows, columns), is_edge=True) if is_recorded else None
    node = Use(columns, numbers, first_column, edge, passes, children=[whole.node], temporaries=0)
    node.tensors = [weakref.ref(each) for each in (tensor, tensor._base) if each is not None]
    own = edge and (edge, _Edge.apply(tensor))
    if picked is not None:
        node, rows = (
            Use(columns, picked, 0, None, True, children=[node], temporaries=0),
            len(picked),
        )
    if (numbers is not None or picked is not None) and any(each.period for each in node.walk()):
        raise CannotTile
    return Formula.combining(node, rows, whole if passes else whole.detached(), edge=own)


def _locate(tensor: TiledTensor, whole: Formula) -> tuple[Tensor | None, int]:
    """Return the numbers of a view's rows, unless it has all in order, and its first column."""
    place, width = Strided.of(tensor), whole.node.columns
    first_row, first_column = divmod(place.offset, width)
    if not (tensor.ndim and tensor.numel()) or place.dtype != tensor.source.dtype or place.is_neg:
        raise CannotTile
    *leading, columns = place.shape
    steps = [step * (side > 1) for side, step in zip(place.shape, place.strides, strict=True)]
    if steps.pop() != (columns > 1) or first_column + columns > width:
        raise CannotTile
    if any(step % width for step in steps):
        raise CannotTile
    layout = tuple(leading), tuple(step // width for step in steps), first_row
    like = torch.empty(whole.rows, device="meta").as_strided(*layout)
    if like.numel() == whole.rows and like.is_contiguous():
        return None, first_column
    if layout not in (known := tensor.source.row_numbers):
        known[layout] = torch.arange(whole.rows, device=tensor.device).as_strided(*layout).flatten()
    return known[layout], first_column


def _is_plain_view(tensor: Tensor, whole: Formula) -> bool:
    """A custom function, such as one that reverses gradients, may lie between the two."""
    step = tensor.grad_fn
    while step and type(step).__name__.rstrip("0123456789") in _VIEW_GRADIENTS:
        step = step.next_functions[0][0]
    return getattr(step, "formula_node", None) is whole.node


class _Edge(torch.autograd.Function):
    """Keeps a way to a tensor's gradient function, which a later write in place would replace."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, matrix = tensor.shape, (tensor.shape[:-1].numel(), tensor.shape[-1])
        return torch.empty_strided(matrix, (0, 0), dtype=tensor.dtype, device=tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.view(ctx.shape)


class _Whole(torch.autograd.Function):
    """The ordinary tensor with a tiled tensor's values and its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: TiledTensor, operator: str) -> Tensor:
        return _place_in(tensor.source.whole(operator), tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _place_in(values: Tensor, tensor: Tensor) -> Tensor:
    """Return a view of `values` with their version counter, which is no view to autograd."""
    view = values.detach()
    with torch.inference_mode(False):
        view.data = Strided.of(tensor).view(values)
    return view


def ordinary(tensor: Tensor, operator: str = "an operator") -> Tensor:
    """Return a tensor that can be read, with the values and the gradient of any tensor."""
    if not isinstance(tensor, TiledTensor):
        return tensor
    if is_deferred(tensor) and is_small(tensor):
        tiler = tensor.source.tiler
        with contextlib.suppress(CannotTile):
            moved = tensor.movedim(axis := column_axis(tensor), -1)
            return evaluate(tiler, formula_of(moved)).view(moved.shape).movedim(-1, axis)
        with contextlib.suppress(CannotTile):
            return evaluate(tiler, formula_of(tensor.unsqueeze(-1))).view(tensor.shape)
    result: Tensor = _Whole.apply(tensor, operator)
    return result


def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator below autograd, where no rule has applied."""
    schema, first = schema_of(func), args[0] if args else None
    if schema.is_composite:  # Under inference_mode, they arrive before torch takes them apart.
        return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if isinstance(first, TiledTensor):
        like = on_meta(Strided.of(first), first.source.count * first.source.dtype.itemsize)
        if schema.is_view:
            with torch.inference_mode(first.is_inference()):
                views = func(like, *args[1:], **kwargs)
                if isinstance(views, Tensor):
                    return TiledTensor(first.source, Strided.of(views))
                return [TiledTensor(first.source, Strided.of(view)) for view in views]
        if schema.needs_no_values:
            return func(
                like, *args[1:], **kwargs | {"device": kwargs.get("device") or first.device}
            )
        if schema.changes_shape and schema.name not in ("set_", "resize_", "resize_as_"):
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
    return _run_on_values(func, args, kwargs)


def _run_on_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    schema = schema_of(func)
    written = tiled_among(
        [args[at] if at < len(args) else kwargs.get(name) for at, name in schema.written]
    )
    originals: dict[int, TiledTensor] = {}

    def values_of(tensor: TiledTensor) -> Tensor:
        source = tensor.source
        is_read = schema.is_trusted and all(each.source is not source for each in written)
        if not (is_read and is_deferred(tensor) and is_small(tensor)):
            allow_whole(tensor)
            source.whole(schema.name)
        with torch.no_grad():
            originals[id(values := ordinary(tensor, schema.name))] = tensor
        return values

    real_args, real_kwargs = replace_tiled((args, kwargs), values_of)
    result = func(*real_args, **real_kwargs)
    for tensor in written:
        assert tensor.source.values is not None
        torch.autograd.graph.increment_version(tensor.source.values)
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def allow_whole(tensor: TiledTensor) -> None:
    """Let the caller's own operator make a tensor whole, at the cost of exceeding the budget."""
    tiler = tensor.source.tiler
    if is_deferred(tensor) and tensor.nbytes > tiler.largest_whole:
        tiler.share.may_refuse = False
