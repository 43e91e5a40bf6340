"""Make torch's own `DistributedDataParallel` work on a model whose weights are in a pool.

Its constructor would copy all weights to broadcast them, and allocate buckets for all gradients.
So it is given a placeholder with the model's buffers. The model then takes the placeholder's place,
and `reducer.Reducer` that of torch's. Inputs, buffers and `no_sync` remain torch's business.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from forebay.errors import UsageError
from forebay.memory.weights.exchange import Exchange
from forebay.memory.weights.reducer import Reducer
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled

_NO_HOOK = "a communication hook", "Leave the hook out, and the gradients are averaged."
_UNSUPPORTED_METHODS = {
    "register_comm_hook": _NO_HOOK,
    "_register_builtin_comm_hook": _NO_HOOK,
    "_register_buffer_comm_hook": _NO_HOOK,
    "join_hook": ("join", "Give every rank the same number of batches, as fb.Loader does."),
    "_update_process_group": (
        "a change of its group",
        "Wrap its module again in the new group.",
    ),
    "__getstate__": ("copying or pickling", "Copy or save its module, which is the model."),
}
_UNSUPPORTED_OPTIONS = {
    "mixed_precision": "Use torch.autocast.",
    "delay_all_reduce_named_params": "Leave it out: all gradients are averaged after backward.",
}
# The reducer accepts any graph, and these would make torch clone the outputs, even tiled ones.
_NEEDLESS_OPTIONS = {"find_unused_parameters": False, "static_graph": False}
_small_models: Any = WeakIdKeyDictionary()


def late_pooling_error() -> UsageError:
    return UsageError(
        "This model was put into a pool, or got other parameters, after DistributedDataParallel "
        "had wrapped it, so its gradients would not be averaged.\n"
        "Call fb.offload_weights and add any adapters first, and wrap the result."
    )


def _refuse(what: str, remedy: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        f"DistributedDataParallel does not support {what} for weights that are in a pool.\n{remedy}"
    )


def note_small_model(model: nn.Module, weights: Weights) -> None:
    """Remember the pool of a model whose parameters are all too small to go into it.

    A rank with a smaller budget may have pooled some, and all ranks must use the same collectives.
    """
    _small_models[model] = weights


def _pool_of(tensors: Sequence[Tensor]) -> Weights | None:
    pools = (each.stored.weights for each in tensors if isinstance(each, Pooled))
    small = (
        weights
        for model, weights in list(_small_models.items())
        if _storages(model.parameters()) & _storages(tensors)
    )
    return next(itertools.chain(pools, small), None)


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    plain = (each for each in tensors if type(each) in (Tensor, nn.Parameter))
    return {each.untyped_storage()._cdata for each in plain if each.layout == torch.strided}


def _is_opaque(parameter: Tensor) -> bool:
    """Whether another library lays out its values, as for a quantized weight."""
    own_dispatch = type(parameter).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not isinstance(parameter, Pooled) and (own_dispatch or parameter.layout != torch.strided)


def _kept(named: Iterable[tuple[str, Any]], ignored: set[str]) -> list[Any]:
    return [tensor for name, tensor in named if name not in ignored]


def _wrap(wrapper: Any, construct: Any, options: dict[str, Any], weights: Weights) -> None:
    module = options["module"]
    for name, remedy in _UNSUPPORTED_OPTIONS.items():
        if options.get(name) is not None:
            _refuse(f"{name}=", remedy)
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    parameters = _kept(module.named_parameters(), ignored)
    placeholder = nn.Module()
    is_trained = any(parameter.requires_grad for parameter in parameters)
    placeholder.weight = nn.Parameter(torch.zeros(1, device=weights.device), is_trained)
    for number, parameter in enumerate(filter(_is_opaque, parameters)):
        if parameter.requires_grad:
            _refuse(
                f"a trained {type(parameter).__name__}",
                "Freeze it, or make it an ordinary parameter.",
            )
        placeholder.register_parameter(f"frozen{number}", parameter)
    for number, buffer in enumerate(_kept(module.named_buffers(), ignored)):
        placeholder.register_buffer(f"buffer{number}", buffer)
    construct(wrapper, **options | _NEEDLESS_OPTIONS | {"module": placeholder})

    wrapper.module, wrapper.parameters_to_ignore = module, ignored
    wrapper._module_parameters, wrapper._use_python_reducer = parameters, False
    wrapper._assign_modules_buffers()
    wrapper._passing_sync_batchnorm_handle(module)
    exchanged = [parameter for parameter in parameters if not _is_opaque(parameter)]
    wrapper.reducer = Reducer(exchanged, weights, wrapper.process_group, wrapper.bucket_bytes_cap)
    wrapper._set_static_graph = lambda: None
    for name, (what, remedy) in _UNSUPPORTED_METHODS.items():
        setattr(wrapper, name, functools.partial(_refuse, what, remedy))
    if options.get("init_sync", True):
        wrapper.reducer.exchange.broadcast()


def _check_parameters(wrapper: Any) -> None:
    """Raise if the parameters are not those that were wrapped."""
    parameters = _kept(wrapper.module.named_parameters(), wrapper.parameters_to_ignore)
    if isinstance(getattr(wrapper, "reducer", None), Reducer):
        known = wrapper._module_parameters
        if len(known) != len(parameters) or any(map(operator.is_not, known, parameters)):
            raise late_pooling_error()
    elif any(isinstance(parameter, Pooled) for parameter in parameters):
        raise late_pooling_error()


@functools.cache
def watch_ddp() -> None:
    """Patch torch, which has no hooks for this. Models that are in no pool are left to it."""
    if not distributed.is_available():
        return
    wrapper_class: Any = DistributedDataParallel
    states: Any = distributed.utils
    construct, pre_forward = wrapper_class.__init__, wrapper_class._pre_forward
    synchronize = states._sync_params_and_buffers

    @functools.wraps(construct)
    def init(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if weights := _pool_of(list(module.parameters())):
            options = inspect.signature(construct).bind(self, module, *args, **kwargs).arguments
            del options["self"]
            _wrap(self, construct, options, weights)
        else:
            construct(self, module, *args, **kwargs)

    @functools.wraps(pre_forward)
    def before_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _check_parameters(self)
        return pre_forward(self, *args, **kwargs)

    # Lightning broadcasts a model with this before it validates, tests or predicts.
    @functools.wraps(synchronize)
    def broadcast(group: Any, tensors: list[Tensor], bucket_bytes: int, src: int) -> None:
        if weights := _pool_of(tensors):
            Exchange(tensors, weights, group).broadcast(src)
        else:
            synchronize(group, tensors, bucket_bytes, src)

    wrapper_class.__init__, wrapper_class._pre_forward = init, before_forward
    states._sync_params_and_buffers = broadcast
