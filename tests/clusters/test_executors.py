import os
import signal
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from making import flow_tree, forebay, read_files, write_files, write_tar
from sklearn.datasets import load_iris

import forebay as fb
from forebay.errors import DataError, ForebayWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore::FutureWarning",
)


def test_an_executor_packs_every_kind_of_source_to_the_same_bytes(folder, tmp_path, small_shards):
    images = read_files(folder)
    write_tar(tmp_path / "a.tar", images | {name[:-3] + "cls": b"1" for name in images})
    flow_tree(tmp_path / "flow", {f"a/{n}": 2 for n in range(5)})
    sources = [
        folder,
        tmp_path / "a.tar",
        tmp_path / "flow",
        (np.ones((999, 9)),),
        [b"x" * n for n in range(99)],
    ]
    for number, source in enumerate(sources):
        fb.pack(source, tmp_path / f"{number}-here")
        with ThreadPoolExecutor(3) as executor:
            fb.pack(source, tmp_path / f"{number}-there", executor=executor)
        expected = read_files(tmp_path / f"{number}-here")
        assert len(expected) > 4
        assert read_files(tmp_path / f"{number}-there") == expected


def test_a_bad_file_is_raised_or_skipped_as_at_home(folder, tmp_path, small_shards):
    source = write_files(tmp_path / "source", read_files(folder) | {"class0/bad.jpg": b""})
    with ThreadPoolExecutor(2) as executor, pytest.raises(DataError, match=r"bad\.jpg is empty"):
        fb.pack(source, tmp_path / "pack", executor=executor)
    with ThreadPoolExecutor(2) as executor, pytest.warns(ForebayWarning, match="1 bad sample"):
        assert len(fb.pack(source, tmp_path / "pack", executor=executor, on_error="skip")) == 103


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Without this file, Ray asks clouds' metadata services where it is, even with statistics off.
    home = write_files(tmp_path_factory.mktemp("home"), {"ray_bootstrap_config.yaml": b"{}"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Makes loopback the node's address.
        import ray

        options = {"include_dashboard": False, "object_store_memory": 100_000_000}
        context = ray.init("local", num_cpus=2, _node_ip_address="127.0.0.1", **options)
        yield ray, context.address_info["gcs_address"]
        ray.shutdown()


@pytest.mark.long
def test_ray_packs_to_the_same_bytes_also_when_a_task_is_killed(cluster, packed, folder, tmp_path):
    ray, address = cluster
    forebay("pack", folder, tmp_path / "pack", "--ray", address)
    assert read_files(tmp_path / "pack") == read_files(packed._store.path)

    def dying(function, *arguments):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    class Dying:
        def submit(self, *call):
            return ray.remote(dying).remote(*call).future()

    fb.pack(folder, tmp_path / "again", executor=Dying())
    assert (tmp_path / "died").exists()
    assert read_files(tmp_path / "again") == read_files(packed._store.path)


@pytest.mark.long
def test_svm_pairs_and_folds_go_to_joblibs_ray_back_end(cluster, monkeypatch):
    from ray.util.joblib import register_ray

    register_ray()
    x, y = load_iris(return_X_y=True)
    expected = fb.svm.SVC(probability=True, random_state=0).fit(x, y).predict_proba(x)
    monkeypatch.setattr("forebay.svm._solution.solve", None)  # So that it cannot happen here.
    with joblib.parallel_config("ray", n_jobs=2):
        model = fb.svm.SVC(probability=True, random_state=0).fit(x, y)
    assert np.array_equal(model.predict_proba(x), expected)
