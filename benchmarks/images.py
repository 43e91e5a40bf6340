"""Image loading beside DALI and DataLoader: batch 64, uint8, two workers, a warm cache."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import harness
from harness import WORK, alternate, isolated, rate, report, report_ratio

import forebay as fb
from forebay import transforms as T

BATCH = 64
SETS = {"photos": {}, "photos-444-q95": {"quality": 95, "subsampling": 0}}


def steps(module, recipe):
    if recipe == "train":
        return [module.RandomResizedCrop(224), module.RandomHorizontalFlip()]
    return [module.Resize(256), module.CenterCrop(224)]


def make_loader(pack, recipe="train", workers=2):
    return fb.Loader(pack, BATCH, shuffle=True, workers=workers, transform=steps(T, recipe))


def forebay_rate(pack, recipe, workers):
    loader = make_loader(pack, recipe, workers)
    return rate(lambda: (len(y) for _, y in loader))


def dataloader_rate(folder, recipe):
    import torch
    from torchvision import datasets, transforms

    transform = transforms.Compose([*steps(transforms, recipe), transforms.PILToTensor()])
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(folder, transform),
        BATCH,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
    )
    return rate(lambda: (len(y) for _, y in loader))


def dali_rate(folder, dynamic, depth):
    """DALI's batches stay N×H×W×3 in its own memory, which spares it a transpose and a copy."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def
    def graph():
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True, name="files")
        crops = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        width = 224.0 - 448.0 * fn.random.coin_flip()
        linear = types.INTERP_LINEAR
        return fn.resize(
            crops, resize_x=width, resize_y=224, interp_type=linear, antialias=True
        ), labels

    pipeline = graph(
        batch_size=BATCH,
        num_threads=2,
        device_id=None,
        exec_dynamic=dynamic,
        prefetch_queue_depth=depth,
    )
    pipeline.build()
    batches = pipeline.epoch_size("files") // BATCH
    return rate(lambda: (len(pipeline.run()[0]) for _ in range(batches)))


def prepared(name):
    folder = harness.photo_folder(name, 10, **SETS[name])
    fb.pack(folder, pack := folder.with_suffix(".fb"))
    return folder, pack


def peers():
    for name in SETS:
        folder, pack = prepared(name)
        settings = [(dynamic, depth) for dynamic in (False, True) for depth in (2, 4)]
        best = max(settings, key=lambda setting: isolated(dali_rate, folder, *setting))
        rates = alternate(
            {
                "dali": partial(isolated, dali_rate, folder, *best),
                "ours": partial(isolated, forebay_rate, pack, "train", 2),
                "torch": partial(isolated, dataloader_rate, folder, "train"),
            }
        )
        report_ratio(f"{name}, training: over DALI", rates["ours"], rates["dali"], least=5)
        report_ratio(f"{name}, training: over DataLoader", rates["ours"], rates["torch"], least=3.5)
        rates = alternate(
            {
                "ours": partial(isolated, forebay_rate, pack, "eval", 2),
                "torch": partial(isolated, dataloader_rate, folder, "eval"),
            }
        )
        report_ratio(f"{name}, evaluation: over DataLoader", *rates.values(), least=1.5)


def gil_share(run):
    """The share of py-spy's samples in which any thread holds the GIL, and `run(seconds)`."""
    run(1)
    seconds, hertz, profile = 10, 197, WORK / "gil.txt"
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    spy += ["-p", os.getpid(), "-d", seconds, "-r", hertz, "-f", "raw", "-o", profile]
    with subprocess.Popen(list(map(str, spy)), stdout=subprocess.PIPE, text=True) as process:
        result = run(seconds)
        # A sample that py-spy could not read was taken while Python ran, so it counts too.
        held = re.search(r"Samples: (\d+) Errors: (\d+)", process.stdout.read()).groups()
    return sum(map(int, held)) / (seconds * hertz), result


def gil_microseconds(pack):
    loader = make_loader(pack)
    share, per_second = gil_share(partial(rate, lambda: (len(y) for _, y in loader)))
    return 1e6 * share / per_second


def scaling():
    _, pack = prepared("photos")
    rates = alternate({n: partial(isolated, forebay_rate, pack, "train", n) for n in (2, 1)})
    report_ratio("two workers over one", *rates.values(), least=1.8)
    held = statistics.median(isolated(gil_microseconds, pack) for _ in range(3))
    report("microseconds an image with the GIL held", held, most=25)


def first_batch_seconds(pack):
    import numba  # noqa: F401
    import torch  # noqa: F401

    started = time.perf_counter()
    next(iter(make_loader(pack)))
    return time.perf_counter() - started


def pack_rate(folder, dest):
    shutil.rmtree(dest, ignore_errors=True)
    pack, started = fb.pack, time.perf_counter()
    return len(pack(folder, dest)) / (time.perf_counter() - started)


def packing():
    for name in SETS:
        folder, pack = prepared(name)
        rates = [isolated(pack_rate, folder, WORK / "scratch.fb") for _ in range(harness.PAIRS)]
        report(f"{name}: packed a second", statistics.median(rates), least=400)
        data, source = fb.open(pack), sum(p.stat().st_size for p in folder.rglob("*.jpg"))
        ratio = (data.nbytes - 3000 * len(data)) / source
        report(f"{name}: size over the source, less 3 kB a record", ratio, most=1.08)
    waits = [isolated(first_batch_seconds, pack) for _ in range(harness.PAIRS)]
    report("seconds to the first batch", statistics.median(waits), most=2)


if __name__ == "__main__":
    harness.main(peers, scaling, packing)
