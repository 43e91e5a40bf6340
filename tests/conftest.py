import gc
import os
import signal
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from making import image_folder

import forebay as fb
from forebay._system import compile_ahead, compile_notice

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Triton reads this when it is first imported, which any test of transformers may cause.
if not os.path.exists("/dev/nvidiactl"):
    os.environ["TRITON_INTERPRET"] = "1"

# albumentations would otherwise ask the internet for a newer version when it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

# What a test prints, and the processes that it starts, must not depend on what is in the cache.
compile_ahead.MOST_HELPERS = 0
compile_notice.QUIET_SECONDS = float("inf")

# A shell's background jobs ignore Ctrl-C, and the tests that send it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


# The SVM's tests are one group. While one worker compiles their kernels, the next compiles those
# for images, and each later finds the other's in numba's cache. The fuzzer and the memory table
# have two long halves each, which reach different workers only at the start.
FIRST = ["svm", "tests/test_fuzzing.py", "tests/test_budget_jobs.py"]


def pytest_collection_modifyitems(items):
    """Form and order the groups that xdist hands to its workers. By default, a group is a file."""

    def group(item):
        path = item.nodeid.partition("::")[0]
        if item.get_closest_marker("alone"):
            return "alone"
        return "svm" if "svm" in path else path

    items.sort(key=lambda item: FIRST.index(group(item)) if group(item) in FIRST else len(FIRST))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group(item)))


def pytest_collection_finish():
    # Otherwise every full garbage collection would walk through the objects of all the libraries.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_mode_is_left():
    """A mode that stayed on torch's stack would change the results of later tests."""
    yield
    if torch := sys.modules.get("torch"):
        left = torch._C._len_torch_function_stack()
        assert not [torch.overrides._pop_mode() for _ in range(left)]
        assert torch._C._is_torch_function_enabled()


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("FOREBAY_TEST_DATA", "/nowhere"))
    if not folder.is_dir():
        pytest.skip("FOREBAY_TEST_DATA is not set")
    return folder.resolve()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """103 JPEGs of several sizes in five classes. Tests leave it as it is."""
    return image_folder(tmp_path_factory.mktemp("shared") / "images", 103, classes=5)


@pytest.fixture(scope="session")
def packed(folder):
    return fb.pack(folder, folder.parent / "images.fb")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("forebay.data.packing.shards._SMALLEST", 1 << 14)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run the command in this process, which spares importing torch again."""
    from forebay.cli.app import main

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["forebay", *map(str, arguments)])
        with warnings.catch_warnings():
            warnings.simplefilter("always", fb.errors.ForebayWarning)
            with pytest.raises(SystemExit) as ended:
                main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed

    threshold = gc.get_threshold()
    yield run
    gc.set_threshold(*threshold)


@pytest.fixture
def blank_charts(monkeypatch):
    """Laying out a report's charts takes longer than a small run. The diagnosis tests do it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
