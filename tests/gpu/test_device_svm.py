"""The SVM's device code: on a GPU if there is one, and else on CPU tensors, interpreted."""

import importlib
import os

import numpy as np
import pytest
import scipy.sparse
import torch
from making import python
from torch.overrides import TorchFunctionMode

import forebay as fb
from forebay.errors import UsageError

KERNEL = "forebay.svm._triton"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture
def fit(monkeypatch):
    pytest.importorskip("triton")
    budget = [None]

    def fit(name, x, y, memory="100MB", **options):
        """The same fit on the device and on the CPU."""
        budget[0] = fb.Budget(memory, device="cuda" if torch.cuda.is_available() else "cpu")
        expected = getattr(fb.svm, name)(**options).fit(x, y)
        with monkeypatch.context() as patch:
            patch.setattr("forebay.svm._training.device_for", lambda *_: budget[0])
            found = getattr(fb.svm, name)(**options).fit(x, y)
        assert found.objective_ == pytest.approx(expected.objective_, 1e-3)
        assert found.intercept_ == pytest.approx(expected.intercept_, abs=0.02)
        return found

    return fit


def data(count, width=4):
    x = np.random.default_rng(0).normal(size=(count, width))
    return x, (x[:, 0] + x[:, 1] ** 2 > 0.3) + 0


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
@pytest.mark.parametrize("size", [None, 10])
def test_all_five_match_the_cpu(fit, name, size):
    found = fit(name, *data(16), working_set_size=size)
    assert all(
        record["bytes_to_device"] and record["bytes_from_device"] for record in found.history_
    )


@pytest.mark.parametrize("kernel", ["linear", "poly", "sigmoid", "precomputed", "sparse"])
def test_each_kernel_and_sparse_data_match(fit, kernel):
    x, y = data(24)
    if kernel == "sparse":
        kernel, x = "rbf", scipy.sparse.random(24, 5000, 0.004, "csr", random_state=0)
    fit(
        "SVC",
        x @ x.T if kernel == "precomputed" else x,
        y,
        kernel=kernel,
        C=0.3,
        working_set_size=16,
    )


def test_a_callers_autocast_changes_nothing(fit, monkeypatch):
    monkeypatch.setattr("forebay.svm._solver.precision_for", lambda *_: np.float32)
    monkeypatch.setattr("forebay.svm._drift.Drift.matters", lambda _: False)
    plain = fit("SVC", *data(16))
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu"):
        assert fit("SVC", *data(16)).objective_ == plain.objective_


class Calls(TorchFunctionMode):
    """Notes the calls that would wait for a GPU, and the precision of each product of matrices."""

    def __init__(self):
        super().__init__()
        self.waits, self.precisions = [], set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__.strip("_")
        is_masked = name in ("getitem", "setitem") and getattr(args[1], "dtype", 0) == torch.bool
        if is_masked or name in ("cpu", "item", "tolist", "bool", "int", "float", "nonzero"):
            self.waits.append(name)
        elif name in ("tensor", "as_tensor") and (kwargs or {}).get("device"):
            self.waits.append(name)  # Its copy to the device blocks.
        elif name == "matmul" and args[0].ndim == 2:
            self.precisions.add(torch.backends.cuda.matmul.fp32_precision)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["SVC", "NuSVC"])
def test_a_round_waits_once_and_never_uses_tf32(fit, name, monkeypatch, request):
    pytest.importorskip("torch", "2.9")
    from forebay.svm._device import DeviceWorkspace

    calls, plain_round, triton = Calls(), DeviceWorkspace.round, importlib.import_module(KERNEL)

    def watched_round(*arguments):
        with calls:
            return plain_round(*arguments)

    class Unwatched:  # Triton's interpreter copies its arguments, which the real kernel does not.
        def __getitem__(self, grid, solve=triton.solve):
            def launch(*arguments, **options):
                with torch._C.DisableTorchFunction():
                    solve[grid](*arguments, **options)

            return launch

    monkeypatch.setattr(DeviceWorkspace, "round", watched_round)
    monkeypatch.setattr(triton, "solve", Unwatched())
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = "tf32"
    rounds = len(fit(name, *data(12), working_set_size=8).history_)
    assert rounds > 1
    assert calls.waits == ["cpu"] * rounds
    assert calls.precisions == {"ieee"}
    assert matmul.fp32_precision == "tf32"


def test_a_missing_c_compiler_is_named(fit, monkeypatch):
    class Unbuilt:
        def __getitem__(self, grid):
            raise RuntimeError("Failed to find C compiler. Please specify via CC")

    monkeypatch.setattr(f"{KERNEL}.solve", Unbuilt())
    with pytest.raises(UsageError, match="Install gcc or clang"):
        fit("SVC", *data(12))


def test_a_working_set_above_1024_and_data_above_the_budget(fit):
    x, y = data(1500, 200)
    x[:, 0] += 1000 * y * (1 + np.arange(1500))  # So that few steps are needed.
    options = {"kernel": "linear", "tol": 0.1}
    assert (
        fit("SVC", x, y, working_set_size=1300, **options).history_[0]["working_set_size"] == 1300
    )
    roomy, tight = (
        fit("SVC", x, y, size, working_set_size=2, **options) for size in ("100MB", "1MB")
    )
    assert tight.history_[-1]["bytes_to_device"] > 5 * roomy.history_[-1]["bytes_to_device"]


def test_the_kernel_compiles_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    code = """
        import triton
        from triton.backends.compiler import GPUTarget
        from forebay.svm._triton import solve
        for block, size, groups, warps in (("*fp32", 4096, 1, 32), ("*fp64", 2, 2, 1)):
            types = [block, "i32", *["*fp64"] * 4, "*u8", "*fp64", "i32", "i32", *["constexpr"] * 2]
            signature = dict(zip(solve.arg_names, types))
            source = triton.compiler.ASTSource(solve, signature, {"SIZE": size, "GROUPS": groups})
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
            print("sm_90" in compiled.asm["ptx"], len(compiled.asm["cubin"]) > 0)
    """
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert python(code, env=environment).split() == ["True"] * 4
