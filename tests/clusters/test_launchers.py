"""Two real processes, whose loaders are made before their process group, or without one."""

import json
import os
import socket
import subprocess
import sys

import pytest

# Importing torch and Lightning is most of the time, so the script forks where it can.
SCRIPT = """
import json, os, sys, warnings, torch, forebay as fb
from forebay._system import limits
from torch import distributed

limits.available_memory = lambda: 800_000_000
warnings.simplefilter("error", fb.errors.ForebayWarning)
DATA = torch.utils.data.TensorDataset(torch.zeros(11, 1), torch.arange(11))

def parts():
    return fb.Loader(DATA, 2, shuffle=True), fb.Budget(), fb.Pool()

def note(name, rank, labels, loader, *budgets):
    sizes = [loader._budget.nbytes, *(b.nbytes for b in budgets)]
    with open(f"{name}{rank}.json", "w") as file:
        json.dump([labels, len(loader), sizes], file)

def run(name, rank, loader, budget, pool):
    labels = [label for _, y in loader for label in y.tolist()]
    note(name, rank, labels, loader, budget, pool._core.budget)

def spawned(rank, pickled):
    made = parts()
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meet", rank=rank, world_size=2)
    run("made", rank, *made)
    run("pickled", rank, *pickled, made[2])
    distributed.destroy_process_group()

def task(rank):
    os.environ.update(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="2", SLURM_PROCID=str(rank))
    run("srun", rank, *parts())
    warnings.resetwarnings()  # The model learns nothing, and is told so.
    loader, model = fb.Loader(DATA, 2), torch.nn.Linear(1, 11)
    assert fb.fit(model, loader, loader, output="run", epochs=1).metrics["samples"] == 11

def accelerated(rank):
    made = parts()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    run("accelerate", rank, accelerate.Accelerator(cpu=True).prepare(made[0]), *made[1:])

if sys.argv[1].startswith("ddp"):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, budget):
            super().__init__()
            self.layer, self.labels, self.budget = torch.nn.Linear(1, 1), [], budget
        def training_step(self, batch):
            self.labels += batch[1].tolist()
            return self.layer(batch[0]).sum()
        def on_train_end(self):
            loader = self.trainer.train_dataloader
            note(sys.argv[1], self.global_rank, self.labels, loader, self.budget)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    fb.Report.save = lambda report, path: None  # Charts take seconds.
    if sys.argv[1] == "spawn":
        torch.multiprocessing.spawn(spawned, (parts()[:2],), nprocs=2)
    elif sys.argv[1] == "srun":
        torch.multiprocessing.start_processes(task, nprocs=2, start_method="fork")
    elif sys.argv[1] == "accelerate":
        import accelerate
        torch.multiprocessing.start_processes(accelerated, nprocs=2, start_method="fork")
    else:
        loader, budget, _ = parts()
        options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "barebones": True}
        lightning.Trainer(strategy=sys.argv[1], **options).fit(Model(budget), loader)
"""


LONG = ["spawn", "accelerate", "ddp", "ddp_spawn"]


@pytest.mark.parametrize(
    "launcher", ["srun", *(pytest.param(name, marks=pytest.mark.long) for name in LONG)]
)
def test_two_ranks_see_each_sample_once_and_share_the_ram(launcher, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    if sys.platform == "linux":
        meeting["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"cwd": tmp_path, "env": os.environ | meeting, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "job.py", launcher], timeout=300, **options)
    assert done.returncode == 0, done.stderr
    for name in ("made", "pickled") if launcher == "spawn" else (launcher,):
        found = [json.loads((tmp_path / f"{name}{rank}.json").read_text()) for rank in range(2)]
        labels, steps, budgets = zip(*found, strict=True)
        assert sorted(labels[0] + labels[1]) == list(range(11))
        assert steps == (3, 3)
        assert {*budgets[0], *budgets[1]} == {300_000_000}
