"""Every path that a budget bounds, measured from outside: `python tests/budget_jobs.py [name ...]`.

A row of `JOBS` makes its data and returns a function of the budget, which runs the job. A new path
joins with one row. For each, this prints the budgets that it tried and what each run took: the rise
in resident memory at its peak, and the pages of its data that it left in the cache. The last number
is the size of the dataset's index, which is in memory before the run. The script exits with 1 if
any run took too much. `--passes 20 --processes 2` measures each row twenty times, on two cores.
"""

import argparse
import contextlib
import functools
import gc
import json
import re
import subprocess
import sys
import tempfile
import threading
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import av
import fsspec
import numpy as np
import pandas as pd
import scipy.sparse
import torch
from making import encoded, flow_tree, picture, write_files, write_tar
from numba.core.event import install_recorder
from outside import (
    drop_cache,
    forget_huge_page_advice,
    growth,
    private_bytes,
    resident,
    resident_bytes,
)

import forebay as fb
from forebay import transforms as T
from forebay._system.arrays import return_freed_thread_memory
from forebay._system.sizes import parse_size
from forebay.errors import BudgetError
from forebay.transforms._pasted.albumentations_pixels import MotionBlur
from forebay.transforms._pasted.albumentations_warps import Affine
from forebay.transforms._recorded import Padding

BUDGET, AMPLE = 16_000_000, 2_000_000_000
CROP, CLIP = T.RandomResizedCrop(128), T.RandomClip(8, 2)


@functools.cache
def folder(side=256, kind="JPEG", count=240):
    data = encoded(picture(side, side, noise=20 * (side < 1000)), kind).ljust(100_000, b"\0")
    files = {f"{n % 3}/{n}.{kind.lower()}": data for n in range(count)}
    return write_files(Path(f"{side}{kind}"), files)


@functools.cache
def images(*arguments):
    return fb.pack(source := folder(*arguments), f"{source}.fb")


def huge(kind="JPEG"):
    return images(2000, kind, 6)


@functools.cache
def annotated():
    image, mask = (
        encoded(picture(400, 400)),
        encoded(picture(400, 400, noise=0)[..., 0] // 64, "PNG"),
    )
    sample = {
        "image": fb.Image(image),
        "mask": fb.Mask(mask),
        "instances": fb.Mask(np.tri(400, dtype=bool)[None].repeat(6, 0)),
        "boxes": fb.Boxes(np.array([[10, 10, 300, 300]] * 6)),
        "points": fb.Keypoints(np.ones((6, 17, 2)), flip_pairs=[(1, 2)]),
        "caption": "words " * 2000,
    }
    return fb.pack([sample] * 64, "annotated.fb")


@functools.cache
def videos(video):
    if not (file := Path("videos/a/0.mp4")).exists():
        file.parent.mkdir(parents=True)
        with av.open(file, "w") as container:
            stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
            stream.width, stream.height, pixels = 480, 360, picture(360, 480, noise=4)
            for number in range(24):
                frame = av.VideoFrame.from_ndarray(np.roll(pixels, number, 1))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        write_files(file.parent, {f"{n}.mp4": file.read_bytes() for n in range(1, 4)})
    return fb.pack("videos", f"{video}.fb", video=video)


def flow(**options):
    flow_tree(Path("flow"), {"a/1": 20, "b/2": 20}, 240, 320)
    return fb.pack("flow", f"flow{len(options)}.fb", **options)


@functools.cache
def rows(count=40_000, width=250):
    return fb.pack((np.ones((count, width), "f4"), np.arange(count) % 7), f"rows{width}.fb")


def table():
    numbers = np.random.default_rng(0).integers(90, size=(30_000, 12))
    return fb.pack(pd.DataFrame(numbers).add_prefix("x"), "table.fb", target="x0")


def tokens():
    np.ones(20_000_000, "u2").tofile("tokens.bin")
    return fb.tokens("tokens.bin", dtype="uint16", length=1024)


@functools.cache
def chats():
    lengths = np.random.default_rng(0).lognormal(6.5, 0.9, 4000).clip(1, 4096).astype(int)
    return fb.pack([{"input_ids": np.arange(length)} for length in lengths], "chats.fb")


def short_chats():
    return fb.pack([{"input_ids": np.arange(1 + n % 9)} for n in range(2000)], "short.fb")


@functools.cache
def photos():
    sizes = [(300, 300), (240, 400), (400, 240)]
    return fb.pack([{"image": fb.Image(encoded(picture(*size)))} for size in sizes] * 60, "p.fb")


@functools.cache
def tiles():
    pixels = picture(1500, 2000)
    sample = {"image": fb.Image(pixels), "mask": fb.Mask(pixels[..., 0] // 64)}
    return fb.pack([sample | {"boxes": fb.Boxes([[9, 9, 900, 900]])}] * 3, "tiles.fb", tiles=True)


@functools.cache
def scene():
    """One sample that is several times the budget, even as it is stored."""
    bands = np.random.default_rng(0).integers(1 << 12, size=(2048, 2048, 8), dtype=np.uint16)
    return fb.pack([{"image": fb.Raster(bands)}], "scene.fb")


def remote():
    return fb.open(f"simplecache::file://{Path(images()._store.path).absolute()}")


@functools.cache
def in_place(kind):
    source, files = folder(), sorted(folder().rglob("*.jpeg"))
    if kind == "tar":
        members = {f"{path.stem}.jpg": path.read_bytes() for path in files}
        source = write_tar(Path("photos.tar"), members)
    elif kind == "zip":
        with zipfile.ZipFile(source := "photos.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in files:
                archive.write(path)
    return fb.pack(source, f"{kind}-in-place.fb", copy=False)


def remote_in_place():
    url = f"memory://{(pack := in_place('tar')._store.path).name}"
    fsspec.filesystem("memory").put_file("photos.tar", f"{url}/photos.tar")
    return fb.open(pack, root=url)


def parquet_in_place(compression, count=400):
    """Gzip leaves no file as it was, so its row groups are inflated."""
    random, photo = np.random.default_rng(0), encoded(picture(256, 256, noise=20))
    ends = (random.integers(200, size=300_000, dtype="u1").tobytes() for _ in range(count))
    table = pd.DataFrame({"image": [photo + end for end in ends], "label": 0})
    table.to_parquet(path := f"{compression}.parquet", compression=compression, row_group_size=20)
    return fb.pack(path, f"{compression}.fb", copy=False)


def same(sample):
    return sample


def load(data, steps=None, batch=16, **options):
    options = {"shuffle": True, "workers": 3, "epoch_size": 8 * batch} | options

    def run(memory):
        with fb.Loader(data, batch, transform=steps, memory=memory, **options) as loader:
            for _ in loader:
                pass

    if isinstance(data, fb.Dataset):
        # The dataset keeps the labels that balancing reads in the warm-up.
        labels = data.labels.nbytes if options.get("weights") == "balanced" else 0
        run.index_bytes = data._store.index_bytes + labels
    return run


def load_to_a_gpu(*arguments, **options):
    """The "meta" device stands for a GPU, since its tensors take none of the host's memory."""
    load_all, event = load(*arguments, device="meta", **options), mock.Mock(synchronize=int)

    def pin(pages):
        np.frombuffer(pages, np.uint8).fill(0)  # Pinned pages are resident.
        return int

    def run(memory):
        streams = mock.Mock(pin=pin, upload=lambda x: (x.to("meta"), event), use=lambda *_: None)
        with mock.patch("forebay.memory.streams.streams_of", return_value=streams):
            load_all(memory)

    vars(run).update(vars(load_all))
    return run


def load_varying(data, steps=None, batch=1, **options):
    return load(data, steps, batch, epoch_size=None, **options)


def two_loaders(memory):
    budget = fb.Budget(memory)
    both = [fb.Loader(images(), 24, transform=[CROP, T.ToTensor()], memory=budget) for _ in "ab"]
    for _first, _second in zip(*both, strict=True):
        pass
    for loader in both:
        loader.close()


def pooled_tensors(memory):
    with fb.Pool(memory) as pool:
        for handle in [pool.put(torch.ones(1 << 18)) for _ in range(120)]:
            with handle.read() as tensor:
                tensor.sum()


def train(memory, weights):
    with fb.Pool(memory) as pool:
        width, batch = (320, 8) if weights else (16, 8192)
        layers = [
            torch.nn.Linear(width, width, device="meta" * weights or "cpu")
            for _ in range(100 if weights else 300)
        ]
        model = torch.nn.Sequential(*layers)
        if weights:
            model = fb.offload_weights(model, pool, checkpoint="weights.safetensors")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            with fb.offload(pool):
                loss = model(torch.ones(batch, width)).square().mean()
            loss.backward()
            optimizer.step()


def pooled_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(320, 320) for _ in range(100)))
    fb.save_weights(model, "weights.safetensors")
    return functools.partial(train, weights=True)


def svm(count, width, classes=2, density=1, mapped=False, noise=1 / 3, **options):
    random, y = np.random.default_rng(0), np.arange(count) % classes
    if density < 1:
        x = scipy.sparse.random(count, width, density, "csr", random_state=random)
    else:
        x = (random.normal(size=(count, width)) * noise + y[:, None]).astype("f4")
    if mapped:
        np.save("x.npy", x)
        x = np.load("x.npy", "r")
    return lambda memory: fb.svm.SVC(memory=memory, **options).fit(x, y).predict(x[:2000])


HEAVY = [T.RandAugment(), T.GaussianBlur(9), T.RandomRotation(30), T.ToTensor(), T.RandomErasing()]
OPENCV_WARP = Affine("opencv bilinear", Padding("reflect"), (-30, 30))
BUCKETS = [(256, 256), (192, 320), (320, 192)]
PACK_JOBS = {
    "a pack": lambda: load(images(), CROP, epoch_size=480),
    "a pack in blocks": lambda: load(images(), CROP, shuffle="blocks", epoch_size=480),
    "a rank's blocks": lambda: load(images(), CROP, shuffle="rank_blocks", rank=1, world_size=2),
    "a URL": lambda: load(remote(), CROP, shuffle="blocks"),
    "a folder in place": lambda: load(in_place("folder"), CROP, epoch_size=480),
    "a tar in place": lambda: load(in_place("tar"), CROP, shuffle="blocks", epoch_size=480),
    "a zip in place": lambda: load(in_place("zip"), CROP, epoch_size=480),
    "Parquet in place": lambda: load(parquet_in_place("snappy", 100), CROP, epoch_size=200),
    "row groups": lambda: load(parquet_in_place("gzip"), CROP, shuffle="blocks", epoch_size=400),
    "a tar in place at a URL": lambda: load(remote_in_place(), CROP, shuffle="blocks"),
    "a subset": lambda: load(images().split(0.5)[0], CROP, weights="balanced"),
    "a mix": lambda: load(fb.concat([images(), huge()]), CROP, mix=[9, 1]),
    "an attached field": lambda: load(images().with_field("z", np.ones((240, 9000))), CROP),
    "huge PNGs": lambda: load(huge("PNG"), CROP, 2),
    "tiles": lambda: load(tiles(), T.RandomCrop(256), 4),
    "tiles, in crops of any size": lambda: load(tiles(), CROP, 2),
    "tiles, cropped by their boxes": lambda: load(tiles(), [T.RandomIoUCrop(), CROP], 2),
    "a large scene": lambda: load(scene(), T.RandomCrop(128), 4),
    "a raster, blended as floats": lambda: load(scene(), [T.RandomCrop(256), T.Resize(128)], 4),
    "masks, boxes and text": lambda: load(annotated(), [CROP, T.SanitizeBoundingBoxes()]),
    "samples of their own size": lambda: load(annotated(), T.RandomHorizontalFlip()),
    "frames": lambda: load(videos("frames"), [CLIP, CROP], 2),
    "copied packets": lambda: load(videos("copy"), [CLIP, CROP], 2),
    "H.264": lambda: load(videos("h264"), [T.SegmentFrames(4), CROP], 2),
    "whole videos": lambda: load(videos("h264"), None, 1),
    "flow": lambda: load(flow(), [CLIP, CROP, T.StackFrames()], 2),
    "lossy flow": lambda: load(flow(max_error=0.1), [CLIP, T.RandomCrop(200)], 2),
    "rows": lambda: load(rows(), None, 512, epoch_size=40_000),
    "rows with a function": lambda: load(rows(), same, 512),
    "balancing many rows": lambda: load(rows(3_000_000, 1), None, 512, weights="balanced"),
    "a table": lambda: load(table(), None, 512, epoch_size=30_000),
    "max_tokens": lambda: load_varying(chats(), max_tokens=8192),
    "tokens that are all hot": lambda: load_varying(short_chats(), max_tokens=8192),
    "pack_to": lambda: load_varying(chats(), None, 32, pack_to=4096),
    "buckets": lambda: load_varying(photos(), T.ToTensor(), 16, buckets=BUCKETS),
    "padded images": lambda: load_varying(photos(), T.ToTensor(), 16, pad=32),
    "pixel transforms and warps": lambda: load(images(), [CROP, *HEAVY]),
    "a motion blur": lambda: load(huge(), [MotionBlur((3, 31), True, (0, 90), (0, 0)), CROP], 2),
    "warps as in OpenCV": lambda: load(huge(), [OPENCV_WARP, T.RandomRotate90(), CROP], 2),
    "views": lambda: load(images(), T.Views(*[[CROP, T.ColorJitter(0.4)]] * 6)),
    "transforms of batches": lambda: load(
        images(), [CROP, T.ToTensor(), T.MixUp(num_classes=3)], 64
    ),
    "soft labels": lambda: load(
        images(), [T.RandomCrop(8), T.ToTensor(), T.MixUp(num_classes=21_841)], 128
    ),
    "large between transforms": lambda: load(
        images(), [T.Resize(2000), T.ColorJitter(0.4), CROP], 2
    ),
    "a function last": lambda: load(images(), [CROP, T.ToTensor(), same], 256, epoch_size=768),
    "Pillow before the crop": lambda: load(huge(), [T.OnPIL(same), CROP], 2),
    "large after a function": lambda: load(
        images(), [same, T.Resize(2000), T.Pad(1), same, CROP], 2
    ),
    "a collate function": lambda: load(images(), [CROP, T.ToTensor()], 64, collate=list),
}
"""The rows that load a pack in this process, where all that the loader takes is measured."""
JOBS = PACK_JOBS | {
    "a folder": lambda: load(folder(), CROP, epoch_size=480),
    "a folder of huge images": lambda: load(folder(2000, "JPEG", 6), CROP, 2),
    "tokens": lambda: load(tokens(), None, 64, epoch_size=19_000),
    "another data set": lambda: load([(picture(8, 8), 0)] * 64, T.Resize(400), 64),
    "processes": lambda: load(images(), [CROP, T.ToTensor(), same], 64, processes=1),
    "to a GPU": lambda: load_to_a_gpu(images(), [CROP, T.ToTensor(), T.RandomErasing()], 64),
    "to a GPU, collated": lambda: load_to_a_gpu(
        images(), [CROP, T.ToTensor()], 64, collate=torch.utils.data.default_collate
    ),
    "two loaders": lambda: two_loaders,
    "a pool": lambda: pooled_tensors,
    "activations": lambda: functools.partial(train, weights=False),
    "weights": pooled_weights,
    "SVM": lambda: svm(20_000, 5, probability=True),
    "SVM, dense and wide": lambda: svm(4000, 600),
    "SVM, sparse": lambda: svm(3000, 100_000, density=0.0005),
    "SVM, linear": lambda: svm(30_000, 40, kernel="linear"),
    "SVM, linear and hard": lambda: svm(6000, 20, noise=5, kernel="linear", C=1e4),
    "SVM, crawling": lambda: svm(300, 5, noise=5, C=1e6, working_set_size=2, max_iter=20_000),
    "SVM, mapped": lambda: svm(30_000, 200, mapped=True),
    "SVM, many classes": lambda: svm(1200, 3, classes=120),
}
LARGER = {"a pool": 4, "activations": 8, "weights": 7}
"""A model and the running operator are not the budget's, so must be small by it."""


def trim_thread_heaps(count=12):
    """A run could otherwise use, unmeasured, the pages that earlier threads left in their heaps."""
    together = threading.Barrier(count)

    def trim():
        together.wait()  # Threads that live at the same time get different heaps.
        return_freed_thread_memory(64 << 20)
        together.wait()

    with ThreadPoolExecutor(count) as threads:
        for _ in range(count):
            threads.submit(trim)


def measure(run, memory, trims=False):
    """Run within this budget, and if that is refused, within the one that the error names.

    Returns the budget, the bytes taken and whether the budget was refused, for each run.
    """
    tried = []
    while memory and len(tried) < 4:
        drop_cache(".")
        gc.collect()
        forget_huge_page_advice()
        if trims:
            trim_thread_heaps()
        libraries = resident() - private_bytes()
        with install_recorder("numba:compiler_lock") as compiler, growth() as grown:
            try:
                run(memory)
                named = None
            except BudgetError as error:
                named = parse_size("it", re.search(r"at least ([\d.]+ \w+)", str(error))[1])
        if compiler.buffer:  # A tight budget can take a path whose kernels were not yet loaded.
            continue
        taken = grown[0]
        if not Path("x.npy").exists():  # A mapped X's pages are the caller's.
            # The system may have dropped pages of the libraries, which then come back.
            taken += resident_bytes(".") - max(resident() - private_bytes() - libraries, 0)
        tried.append((memory, taken, bool(named)))
        memory = named
    return tried


def keeps_to_its_budget(tried):
    """Whether no run took over 110% of its budget, and the budget that an error named worked."""
    refusals = [is_refused for _, _, is_refused in tried]
    fits = all(taken <= 1.1 * budget for budget, taken, _ in tried)
    return fits and refusals in ([False], [True, False])


def measure_rows(names, passes, trims=False):
    """Print a line for each pass of each row, and return the names of the rows that failed."""
    failed = set()
    for name in names:
        run = JOBS[name]()
        run(AMPLE)  # Libraries and kernels are not the budget's.
        gc.collect()
        gc.freeze()  # The collection before each run then skips the libraries' objects.
        for _ in range(passes):
            tried = measure(run, BUDGET * LARGER.get(name, 1), trims)
            print(
                json.dumps([name, tried, getattr(run, "index_bytes", 0)]) + "\n", end="", flush=True
            )
            if not keeps_to_its_budget(tried):
                failed.add(name)
        Path("x.npy").unlink(missing_ok=True)
    return sorted(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), help="the rows to measure")
    parser.add_argument("--passes", type=int, default=1, help="how often to measure each row")
    parser.add_argument("--processes", type=int, default=1, help="how many share the rows")
    parser.add_argument("--trim", action="store_true", help="first empty the threads' heaps")
    options = parser.parse_args()
    if (count := min(options.processes, len(options.names))) > 1:
        command = [sys.executable, __file__, f"--passes={options.passes}"]
        command += ["--trim"] if options.trim else []
        children = [subprocess.Popen(command + options.names[n::count]) for n in range(count)]
        statuses = [child.wait() for child in children]
        sys.exit(int(any(statuses)))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as work, contextlib.chdir(work):
        failed = measure_rows(options.names, options.passes, options.trim)
    if failed:
        sys.exit(f"These rows did not keep to their budgets: {failed}")


if __name__ == "__main__":
    main()
