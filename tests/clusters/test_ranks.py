import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from making import events, people, python, weights, write_table

import forebay as fb

SCRIPT = """
import json, os, signal, sys, time, torch, forebay as fb
root = sys.argv[1]
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

fb.Report.save = lambda report, path: path.write_text(str(report))  # Charts take seconds.

def fit(name, samples, epochs, killed_at=0, **options):
    torch.manual_seed(0)
    x = torch.randn(50, 4)
    data = [(row, int(row[0] > 0)) for row in x]
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    seen = []
    def note(module, inputs):
        seen.extend([inputs[0][:, 0].tolist()] * module.training)
        if len(seen) == killed_at and rank == 1 and attempt == "0":
            os.kill(os.getpid(), signal.SIGKILL)
    model.register_forward_pre_hook(note)
    slow = lambda x: time.sleep(0.01 * (rank == 1)) or x
    train = fb.Loader(data[:samples], 12 // ranks, shuffle=True, transform=slow)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
    steady = torch.optim.lr_scheduler.StepLR(optimizer, 99)
    options |= {"output": f"{root}/{name}", "epochs": epochs, "scheduler": steady}
    fb.fit(model, train, fb.Loader(data[:21], 4), **options)
    with open(f"{root}/{name}-seen{rank}.json", "w") as file:
        json.dump(seen, file)

def fit_all(own, size, jobs):
    global rank, ranks
    rank, ranks = own, size
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    for job in json.loads(jobs):
        fit(**job)

if "RANK" in os.environ:
    fit_all(rank, ranks, sys.argv[2])
else:  # Forked ranks share the imports, which take longer than the training.
    import torch._dynamo, forebay.train.fitting
    for size, jobs in (1, sys.argv[2]), (3, sys.argv[3]):
        torch.multiprocessing.start_processes(fit_all, (size, jobs), size, start_method="fork")

if ranks == 2:
    data, tools = [(torch.tensor([n / 9]), n % 2) for n in range(21)], torch.utils.data
    def count(name, evaluated, seed=0):
        train, model = fb.Loader(data, 8, shuffle=True, seed=seed), torch.nn.Linear(1, 2)
        result = fb.fit(model, train, evaluated, output=f"{root}/{name}", max_steps=1)
        sys.stderr.write(f"{name} counts {result.metrics['samples']}. ")
    count("padded", tools.DataLoader(data, 4, sampler=tools.DistributedSampler(data)))
    count("whole", list(tools.DataLoader(data, 4)))
    count("halved", list(tools.DataLoader(data[rank::2], 4)))
    try:
        count("seeded", None, seed=rank)
    except fb.ForebayError as error:
        print(error, file=sys.stderr)
"""


def torchrun(ranks, *arguments, restarts=0):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    done = subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    (script := root / "train.py").write_text(SCRIPT)

    def jobs(ranks, *more):
        sizes = {
            "plain": {"samples": 41},
            "added": {"samples": 41, "accumulate": 3},
            "tiny": {"samples": 2},
        }
        return json.dumps(
            [*more, *({"name": f"{n}{ranks}", "epochs": 3, **sizes[n]} for n in sizes)]
        )

    moved, killed = {"name": "moved", "samples": 41}, {"name": "killed", "samples": 41, "epochs": 3}
    killed |= {"killed_at": 6, "checkpoint_interval_steps": 2}
    printed = torchrun(2, script, root, jobs(2, killed, moved | {"epochs": 1}), restarts=1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    python(SCRIPT, root, jobs(1), jobs(3, moved | {"epochs": 3}), env=os.environ | meeting)
    return root, printed


def assert_close(run, expected):
    for name, value in weights(expected).items():
        assert weights(run)[name] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["plain", "added", "tiny"])
def test_ranks_see_the_same_samples_and_reach_the_same_weights(runs, name, ranks):
    root, _ = runs
    seen = [
        json.loads((root / f"{name}{ranks}-seen{rank}.json").read_text()) for rank in range(ranks)
    ]
    steps = [[value for part in step for value in part] for step in zip(*seen, strict=True)]
    assert steps == json.loads((root / f"{name}1-seen0.json").read_text())
    assert_close(root / f"{name}{ranks}", root / f"{name}1")
    found, expected = (events(root / f"{name}{n}", "eval")[-1] for n in (ranks, 1))
    assert (found["samples"], found["accuracy"]) == (21, expected["accuracy"])
    assert (found["loss"], found["auc"]) == pytest.approx((expected["loss"], expected["auc"]), 1e-4)


def test_a_killed_rank_resumes_and_a_run_moves_from_two_ranks_to_three(runs):
    root, printed = runs
    assert "killed after step 4." in printed
    for name in ("killed", "moved"):
        assert_close(root / name, root / "plain1")
        assert events(root / name, "train")[-1]["samples"] == 3 * 41


def test_other_loaders_count_each_sample_once_and_ranks_must_agree(runs):
    assert all(f"{name} counts 21." in runs[1] for name in ("padded", "whole", "halved"))
    assert "loaders differ in seed" in runs[1]


def test_the_report_names_the_slowest_rank(runs):
    assert "Rank 1 of 3 is the slowest" in (runs[0] / "plain3/report.html").read_text()


@pytest.mark.long
def test_the_command_trains_a_table_under_torchrun(tmp_path):
    table = write_table(tmp_path / "t.csv", people(101))
    flags = ["--data-train", table, "--data-eval", table, "--target", "rich", "--epochs", 2]
    printed = torchrun(2, "-m", "forebay", "train", *flags, "--output", tmp_path / "run")
    assert printed.count("the key of each prediction") == 1
    assert [events(tmp_path / "run", kind)[-1]["samples"] for kind in ("train", "eval")] == [
        202,
        101,
    ]


def test_a_rank_finds_its_batch_among_a_billion_samples():
    class Numbers:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            return index

    options = {"shuffle": True, "rank": 999, "world_size": 1000, "memory": "5MB", "output": "numpy"}
    with fb.Loader(Numbers(), 64, workers=0, **options) as loader:
        loader.load_state_dict(loader.state_dict() | {"epoch": 3, "position": 900_000_000})
        batch = next(iter(loader))
    assert len(np.unique(batch)) == 64
    assert np.ptp(batch) > 5e8
