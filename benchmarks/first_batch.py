"""The README's recipe, from no compiled kernel to the first batch. Imports are included."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import PAIRS, WORK, isolated, main, report


def readme(images, pack):
    """The time of day at the first batch, and how many kernels this process compiled."""
    from numba.core.event import install_recorder
    from timm.data import create_transform

    import forebay as fb

    policy = "rand-m9-mstd0.5-inc1"
    recipe = create_transform(224, is_training=True, auto_augment=policy, re_prob=0.25)
    with install_recorder("numba:compile") as compiled:
        data = fb.pack(images, pack)
        with fb.Loader(data, 128, shuffle=True, transform=recipe, memory="2GB") as loader:
            next(iter(loader))
            now = time.time()
    kernels = [e.data["dispatcher"] for _, e in compiled.buffer if e.is_start]
    return now, sum(type(kernel).__name__ == "Kernel" for kernel in kernels)


def demo_images():
    from forebay.data.sources.demo_images import write_demo_images

    if not (folder := WORK / "demo-images").exists():
        write_demo_images(aside := Path(tempfile.mkdtemp(dir=WORK)) / "images")
        aside.rename(folder)
    return folder / "train"


def start(images, folder, name, **env):
    """Seconds from starting a process to its first batch, and the kernels that it compiled."""
    started = time.time()
    env["NUMBA_CACHE_DIR"] = os.path.join(folder, "kernels")
    ended, kernels = isolated(readme, images, os.path.join(folder, name), env=env)
    return ended - started, kernels


def first_batch():
    images, cold, warm = demo_images(), [], []
    for _ in range(PAIRS):
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            cold.append(start(images, folder, "cold.fb")[0])
            warm.append(start(images, folder, "warm.fb")[0])
    detail = f"rounds {min(cold):.1f} to {max(cold):.1f}"
    name = "Seconds to the first batch, with"
    report(f"{name} no kernel compiled", statistics.median(cold), most=15, detail=detail)
    report(f"{name} the kernels on disk", statistics.median(warm))


def ranks():
    """Two processes start together. A kernel that both compiled would have one file."""
    # With a rank for each CPU, no helper starts, and so every compilation is counted.
    images, env = demo_images(), {"LOCAL_WORLD_SIZE": str(os.cpu_count())}
    with tempfile.TemporaryDirectory(dir=WORK) as folder, ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(lambda rank: start(images, folder, f"{rank}.fb", **env), range(2)))
        files = len(list(Path(folder, "kernels").rglob("*.nbc")))
    report("Seconds to the first batch of two processes", max(seconds for seconds, _ in runs))
    report(
        "Kernels that they compiled, over those on disk", sum(n for _, n in runs) / files, most=1
    )


if __name__ == "__main__":
    main(first_batch, ranks)
