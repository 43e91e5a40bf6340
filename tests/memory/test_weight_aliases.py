"""Writes that no schema declares, aliases and addresses: as in plain torch, or an error."""

import copy
import io

import pytest
import torch
from making import python
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import forebay as fb
from forebay.errors import UsageError

# In the first, a weight is several blocks and is soon evicted. The second holds everything.
pytestmark = pytest.mark.parametrize("memory", [250_000, 100_000_000])
SIDE = 128


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(6)))


def check(use, memory, make=network):
    """`use` returns tensors, which must be equal in a pool and without one, as must the weights."""
    outcomes = []
    for model in make(), fb.offload_weights(make(), fb.Pool(memory)):
        torch.manual_seed(0)
        found = [*(use(model) or ()), *model.state_dict().values()]
        outcomes.append([tensor.detach().cpu().resolve_conj().resolve_neg() for tensor in found])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def backward(model):
    (loss := model(torch.ones(SIDE)).square().mean()).backward()
    return loss


@torch.library.custom_op("forebay_tests::lie", mutates_args=())
def lie(weight: torch.Tensor) -> torch.Tensor:
    weight.numpy()[-1] = 7
    return weight.sum()


def batch_norm(model):
    mean, variance = model[0].weight.data[0], model[1].weight.data[1].abs_()
    return [nn.functional.batch_norm(torch.randn(4, SIDE), mean, variance, training=True)]


def conjugate(model):
    numbers = torch.view_as_complex(model[0].weight.data.view(SIDE, -1, 2))
    lazy = numbers.conj()
    torch.save(lazy, file := io.BytesIO())
    found = [lazy.clone(), lazy.imag + 0, lazy @ numbers.T, torch.load(io.BytesIO(file.getvalue()))]
    lazy[0].add_(1j)
    return found


def failed_write(model):
    with pytest.raises(RuntimeError, match="overflow"):
        model[0].weight.data.add_(model[1].weight.data, alpha=1e300)
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        (model[0].weight.data.short() + 1) % model[1].weight.data.short()


def flat_weights(model):
    flat = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
    nn.utils.vector_to_parameters(flat, model.parameters())
    for _ in range(2):
        backward(model)
        flat -= 0.1 * torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()])
        torch.optim.SGD(model.parameters(), 0.1, momentum=0.9).step()
    return [flat]


def flat_gradients(model):
    flat = torch.zeros(len(model), SIDE, SIDE)
    for weight, part in zip(model.parameters(), flat, strict=True):
        weight.grad = part
    for _ in range(2):
        flat.zero_()
        backward(model)
        flat *= 0.5
        torch.optim.SGD(model.parameters(), 0.1).step()
    return [flat]


def teacher(model):
    own, tied, other = nn.Linear(SIDE, SIDE), nn.Linear(SIDE, SIDE), torch.empty(0)
    own.weight.data, tied.weight.data = model[0].weight.data.clone(), model[1].weight.data
    other.set_(model[2].weight.data)
    for _ in range(2):
        backward(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
        own.weight.data = 0.9 * own.weight.data + 0.1 * model[0].weight.data
        tied.weight.data[0] += 1
    return own.weight, tied.weight, other


def swapped_average(model):
    averages = [weight.data.clone().mul_(0.5) for weight in model.parameters()]
    backups = [weight.data for weight in model.parameters()]
    losses = []
    for values in averages, backups:
        for weight, value in zip(model.parameters(), values, strict=True):
            weight.data = value
        losses.append(backward(model))
    return losses


def cast_of_a_dropped_tensor(model):
    casts = []
    for length in 1, 62, 63, 64:
        source = model[0].weight.data.clone()
        for _ in range(length):
            source.add_(1)
        cast = source.half()
        del source
        casts.append((cast + 1).cpu())
    return casts


def slices(model):
    model[0].weight.data = torch.randn(8 * SIDE, SIDE)[SIDE : 2 * SIDE]
    model[1].weight.data = torch.randn(SIDE, 8 * SIDE)[:, :SIDE]
    model[2].weight.data = model[3].weight.data = torch.randn(SIDE, SIDE)
    backward(model)
    torch.optim.SGD(model.parameters(), 0.1).step()
    return [backward(model)]


def copied_ties(model):
    model[1].weight.data = model[0].weight.data
    state = copy.deepcopy(model.state_dict())
    state["0.weight"].add_(1)
    return state.values()


def stale_graph(model):
    (loss := model(torch.ones(SIDE)).sum()).backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), foreach=True).step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


USES = {
    "an operator whose schema hides a write": lambda model: [lie(model[0].weight.data)],
    "unsafe_chunk": lambda model: [model[0].weight.data.unsafe_chunk(2)[1].zero_()],
    "random values like a weight": lambda model: [torch.randn_like(model[0].weight.T)],
    **{
        use.__name__: use
        for use in (batch_norm, conjugate, failed_write, flat_weights, flat_gradients)
    },
    **{use.__name__: use for use in (teacher, swapped_average, cast_of_a_dropped_tensor)},
    **{use.__name__: use for use in (slices, copied_ties, stale_graph)},
}


@pytest.mark.parametrize("use", USES)
def test_a_use_gives_what_it_gives_without_a_pool(use, memory):
    check(USES[use], memory)


def test_assigned_values_enter_the_pool_once_no_alias_is_left(memory):
    model = fb.offload_weights(network(), pool := fb.Pool(memory))
    size = pool.stats.to_dict()["weights"]["bytes"]
    kept = torch.ones(SIDE, SIDE)
    for weight in model.parameters():
        weight.data = kept if weight is model[0].weight else torch.ones(SIDE, SIDE)
    assert pool.stats.to_dict()["weights"]["bytes"] == size - 2 * kept.nbytes
    del kept
    backward(model)
    assert pool.stats.to_dict()["weights"]["bytes"] == size


def test_slices_of_a_dropped_vector_enter_the_pool(memory):
    model = fb.offload_weights(network(), pool := fb.Pool(memory))
    nn.utils.vector_to_parameters(torch.ones(len(model) * SIDE**2) / SIDE, model.parameters())
    assert backward(model) == 1
    assert pool.stats.to_dict()["weights"]["bytes"] == len(model) * SIDE**2 * 4


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_output_of_another_shape_is_refused(memory):
    weight = fb.offload_weights(network(), fb.Pool(memory))[0].weight.data
    with pytest.raises(UsageError, match="would change the shape"):
        torch.mm(torch.ones(4, 4), torch.ones(4, 4), out=weight)
    assert torch.equal(weight, network()[0].weight)


def test_weights_that_are_views_of_a_buffer_are_not_cut_from_it(memory):
    flat = nn.utils.parameters_to_vector((model := network()).parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    with pytest.raises(UsageError, match=r"0\.weight is a view of a larger tensor"):
        fb.offload_weights(model, fb.Pool(memory))


@pytest.mark.parametrize("norm", ["spectral_norm", "orthogonal", "weight_norm"])
@pytest.mark.parametrize("is_added_in_pool", [False, True])
def test_parametrizations_can_be_added_and_removed(norm, is_added_in_pool, memory):
    def add(model):
        getattr(parametrizations, norm)(model[0])
        return model

    def use(model):
        loss = backward(add(model) if is_added_in_pool else model)
        parametrize.remove_parametrizations(model[0], "weight")
        return loss, backward(model)

    check(use, memory, network if is_added_in_pool else lambda: add(network()))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_transformer_that_trains_in_a_budget_is_evaluated_in_it(mode, memory):
    def make():
        torch.manual_seed(0)
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(96, 2, 384, batch_first=True), 2)

    def use(model):
        model(x := torch.randn(2, 5, 96)).sum().backward()
        with mode():
            padded = model.eval()(
                x, src_key_padding_mask=torch.arange(5) > torch.tensor([[4], [2]])
            )
            return model(x), padded, model.layers[0].self_attn(x, x, x)[0]

    check(use, memory, make)


def test_an_element_is_formatted_as_a_number(memory):
    ours, theirs = (
        m[0].weight[0, 0] for m in (fb.offload_weights(network(), fb.Pool(memory)), network())
    )
    assert (f"{ours:.4f}", repr(ours)) == (f"{theirs:.4f}", repr(theirs.detach()))


ADDRESS_USES = """
    import io, warnings, numpy as np, torch, forebay as fb
    warnings.simplefilter("ignore")
    x, plain = torch.ones(2, 128), torch.nn.Linear(128, 128).eval()

    def saved(module):
        torch.jit.save(module, file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))(x)

    for use in [
        lambda m: torch.from_dlpack(m.weight.detach()),
        lambda m: torch.tensor(np.from_dlpack(m.weight.detach())),
        lambda m: torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.weight.detach())),
        lambda m: m.weight.data.apply_(float),
        lambda m: torch.Tensor.apply_(m.weight.data, float),
        lambda m: torch.zeros(128, 128).map_(m.weight.data, max),
        lambda m: torch.tensor(torch.Tensor.tolist(m.weight.data)),
        lambda m: torch.tensor(torch.Tensor.numpy(m.weight.data)),
        lambda m: torch.tensor([m.weight.data[0, 0], m.weight.data[1, 1]]),
        lambda m: torch.asarray(m.weight.data, copy=True),
        lambda m: torch.jit.script(m)(x),
        lambda m: torch.jit.trace(m, x)(x),
        lambda m: saved(torch.jit.script(m)),
        lambda m: saved(torch.jit.trace(m, x)),
        lambda m: saved(torch.jit.freeze(torch.jit.script(m))),
        lambda m: saved(torch.jit.trace(lambda x, w=m.weight.data: x @ w, x)),
    ]:
        model = torch.nn.Linear(128, 128).eval()
        model.load_state_dict(plain.state_dict())
        try:
            found = use(fb.offload_weights(model, fb.Pool({memory}))).cpu()
        except (RuntimeError, TypeError, fb.ForebayError):
            print("raised")
        else:
            print("right" if torch.allclose(found, use(plain), atol=1e-6) else "wrong")
"""


def test_code_that_takes_an_address_works_or_raises(memory):
    outcomes = python(ADDRESS_USES.format(memory=memory))
    assert set(outcomes.split()) == {"right", "raised"}


COLLECTIVES = """
    import os, torch, torch.distributed as dist, forebay as fb
    from torch.distributed import _functional_collectives as functional
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank = int(not (child := os.fork()))
    dist.init_process_group("gloo", "file://{store}", rank=rank, world_size=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(7)))
    fb.offload_weights(model, fb.Pool({memory}))
    a, b, c, d, e, f, g = (weight.data.fill_(rank + 1) for weight in model.parameters())
    dist.all_reduce(a)
    work = dist.all_reduce(b, async_op=True)
    dist.broadcast(c, 1)
    dist.all_gather(list(d.chunk(2)), torch.full((64, 128), 10.0 * rank))
    dist.reduce(e[:64], 0)
    summed = functional.all_reduce(f, "sum", dist.group.WORLD)
    work.wait()
    if rank:
        dist.send(g, 0)
        dist.barrier()
        os._exit(0)
    try:
        dist.recv(g, 1)
    except fb.ForebayError:
        dist.recv(received := torch.empty(128, 128), 1)
    print([each.mean().item() for each in (a, b, c, d, e, summed, received)])
    dist.barrier()
    os.waitpid(child, 0)
"""


def test_collectives_change_pooled_tensors(memory, tmp_path):
    printed = python(COLLECTIVES.format(memory=memory, store=tmp_path / "store"))
    assert printed.splitlines()[-1] == "[3.0, 3.0, 2.0, 5.0, 2.0, 3.0, 2.0]"
