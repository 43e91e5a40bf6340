"""Which of a job's processes this is, and how many of them share its machine.

Many launchers make the process group only after the program has made its loaders, so the answers
can change, and are to be asked for at the time of use. Nothing here waits for another rank.
"""

import os
import re
import sys

# Slurm numbers its own steps, such as a batch script or salloc's shell, from here on.
_SPECIAL_STEPS = 0xFFFFFFF0


def _number(*names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    for name in names:
        if (text := os.environ.get(name, "")).isdecimal():
            return int(text)
    return None


def group_rank() -> tuple[int, int] | None:
    """The rank and the number of ranks in torch.distributed's group, while there is one."""
    distributed = sys.modules.get("torch.distributed")
    # The name is missing from a build without it, and while another thread imports it.
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def _torchrun_rank() -> tuple[int, int] | None:
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    return None if rank is None or size is None else (rank, size)


def _srun_rank() -> tuple[int, int] | None:
    """Return srun's rank and task count, only in an ordinary Slurm step. A batch script and an
    interactive shell have SLURM_PROCID and SLURM_NTASKS too, but run alone."""
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    if step is None or step >= _SPECIAL_STEPS or "SLURM_PTY_PORT" in os.environ:
        return None
    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    return None if rank is None or size is None else (rank, size)


def present_rank() -> tuple[int, int]:
    """The rank and the number of ranks: the group's, or else torchrun's, or else srun's."""
    return group_rank() or _torchrun_rank() or _srun_rank() or (0, 1)


def unconfirmed_rank() -> tuple[int, int] | None:
    """The rank and the number of ranks, if only srun's variables say that there are several.

    Such tasks may as well be the independent runs of a sweep.
    """
    if group_rank() or _torchrun_rank() or os.environ.get("MASTER_ADDR"):
        return None
    task = _srun_rank()
    return task if task and task[1] > 1 else None


def local_rank() -> int | None:
    """This process's number on its machine: torchrun's, or else srun's, if either started it."""
    number = _number("LOCAL_RANK")
    return _number("SLURM_LOCALID") if number is None and _srun_rank() else number


def _tasks_here(tasks: int) -> int:
    """How many of srun's `tasks` are on this machine. Slurm lists them as in "4(x2),3"."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE")
    node = _number("SLURM_NODEID") or 0
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed or ""):
        if (node := node - int(repeats or 1)) < 0:
            return min(int(count), tasks)
    return -(-tasks // (_number("SLURM_STEP_NUM_NODES", "SLURM_NNODES") or 1))


def local_ranks() -> int:
    """How many ranks are on this machine. If that is unknown, the most there can be."""
    if count := _number("LOCAL_WORLD_SIZE"):
        return count
    size = present_rank()[1]
    if (task := _srun_rank()) and (tasks := task[1]):
        # Each task may have started several ranks.
        return max(_tasks_here(tasks), 1) * -(-size // tasks)
    if size > 1 and group_rank() and "nccl" in sys.modules["torch.distributed"].get_backend():
        # NCCL needs a GPU for each rank. A rank that sees just one may have been shown its own.
        gpus: int = sys.modules["torch"].cuda.device_count()
        return min(size, gpus) if gpus > 1 else size
    return max(size, 1)


def allotted_cpus() -> int | None:
    """This rank's part of the CPUs that srun has given to its task, if it says."""
    if not (task := _srun_rank()):
        return None
    here = max(_tasks_here(task[1]), 1)
    cpus = _number("SLURM_CPUS_PER_TASK") or (_number("SLURM_CPUS_ON_NODE") or 0) // here
    return max(cpus // -(-local_ranks() // here), 1) if cpus else None
