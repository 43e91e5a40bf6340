"""Feed mutated files to the readers, with numba's bounds checks on.

    python tests/fuzzing.py 100000 [target ...]

A target may refuse its input with forebay's own errors. Any other exception, a hang or a crash ends
the run. The inputs are seeded, so a failure repeats. The targets in `SLOW` get a fifth as many.
"""

import contextlib
import faulthandler
import itertools
import os
import shutil
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

if __name__ == "__main__":
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    # Code with checks must not share a cache with code that has none.
    os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parent / "__pycache__" / "checked")

import fuzzing_sources
import fuzzing_stored
import fuzzing_tiles
import numpy as np
import zstandard
from fuzzing_changes import chunk, mistype, mutate, outcomes, pick, scramble
from making import (
    ROOT,
    encoded,
    flo,
    flow_field,
    flow_tree,
    forge,
    image_folder,
    npy,
    picture,
    pillow,
)

import forebay as fb
from forebay import transforms as T
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.stores.paths import open_pack
from forebay.data.tables.encoder import RowEncoder
from forebay.data.tables.inference import infer
from forebay.data.tables.schema import Given
from forebay.data.tables.table import Table
from forebay.media import images, instances, png
from forebay.media.flow import codec
from forebay.media.flow.flo import read_flo
from forebay.media.jpeg import crop, header
from forebay.media.jpeg.index import build_index
from forebay.media.npy import read_npy
from forebay.svm._data_file import read_data


def jpegs():
    kinds = [{"subsampling": n, "optimize": n == 1} for n in range(3)]
    kinds += [{"restart_marker_blocks": 2}, {"restart_marker_rows": 1}]
    files = [encoded(picture(70, 90, n, 60), quality=97, **kind) for n, kind in enumerate(kinds)]
    return [*files, encoded(picture(90, 100, 3, 60)[..., 0], quality=97)]


def decode_some_box(data, index, height, width, random):
    top, left = int(random.integers(height)), int(random.integers(width))
    bottom, right = int(random.integers(top, height)) + 1, int(random.integers(left, width)) + 1
    scratch = np.empty(crop.scratch_bytes(height, width), np.uint8)
    arrays = (np.frombuffer(bytearray(content), np.uint8) for content in (data, index))
    return images.decode_box(*arrays, [top, left, bottom, right], scratch), (
        top,
        left,
        bottom,
        right,
    )


def jpeg_walker(random, _):
    """What the walker accepts must decode, and to Pillow's pixels wherever Pillow reads it."""
    files = jpegs()
    while True:
        data = mutate(files[random.integers(len(files))], random)
        jpeg = header.parse(data)
        index = jpeg and build_index(data, jpeg)
        if index:
            pixels, (top, left, bottom, right) = decode_some_box(
                data, index, jpeg.height, jpeg.width, random
            )
            with contextlib.suppress(OSError):
                assert np.array_equal(pixels, pillow(data)[top:bottom, left:right])
        yield bool(index)


def jpeg_crop(random, _):
    cases = [(data, build_index(data, jpeg := header.parse(data)), jpeg) for data in jpegs()]
    while True:
        data, index, jpeg = cases[random.integers(len(cases))]
        which = random.integers(3)
        data = data if which == 0 else mutate(data, random)
        index = index if which == 1 else mutate(index, random, front=80)
        try:
            decode_some_box(data, index, jpeg.height, jpeg.width, random)
        except images.BadMediaError:
            yield False
        else:
            yield True


def png_decoder(random, _):
    """Mostly mutate the rows or the header and seal them again, or the CRCs would refuse them."""
    kinds = [(1, 0, 1), (8, 0, 1), (16, 0, 1), (2, 3, 1), (4, 3, 1), (8, 2, 3), (16, 2, 3)]
    while True:
        bits, colours, channels = kinds[random.integers(len(kinds))]
        height, width = random.integers(1, 40, 2).tolist()
        rows = random.integers(256, size=(height, 1 + (width * bits * channels + 7) // 8))
        rows *= random.random(rows.shape) < 0.1
        rows[:, 0] = random.integers(5, size=height)
        head = width.to_bytes(4) + height.to_bytes(4) + bytes([bits, colours, 0, 0, 0])
        rows, which = rows.astype(np.uint8).tobytes(), random.integers(4)
        stream = zlib.compress(mutate(rows, random) if which == 0 else rows)
        data = png.SIGNATURE + chunk(b"IHDR", mutate(head, random) if which == 1 else head)
        data += chunk(b"IDAT", mutate(stream, random) if which == 2 else stream)
        data += chunk(b"IEND", b"")
        data = mutate(data, random) if which == 3 else data
        top, left = int(random.integers(height)), int(random.integers(width))
        box = top, left, random.integers(top, height) + 1, random.integers(left, width) + 1
        png.class_box(np.array(bytearray(data)), *map(int, box), np.empty(1 << 14, np.uint8))
        file = png.parse(data)
        accepted = file is not None and png.decode(file, box) is not None
        with contextlib.suppress(images.BadMediaError):
            if accepted and which != 2:
                whole = images.decode_mask(data := images.as_array(data))
                assert np.array_equal(png.mask_box(file, box), whole[top : box[2], left : box[3]])
        yield accepted


def instance_masks(random, _):
    masks = random.integers(3, size=(3, 9, 20), dtype=np.uint8)
    head, frame = (data := instances.encode(masks))[:14], data[14:]
    while True:
        data = (
            mutate(head + frame, random, front=20)
            if random.random() < 0.2
            else head + zstandard.compress(mutate(zstandard.decompress(frame), random))
        )
        top, left = int(random.integers(9)), int(random.integers(20))
        box = top, left, random.integers(top, 9) + 1, random.integers(left, 20) + 1
        try:
            instances.decode(images.as_array(data), (9, 20), masks.nbytes, box)
        except images.BadMediaError:
            yield False
        else:
            yield True


def fuzz_pack(random, work, transform):
    pack = work / "pack"
    originals = {path: path.read_bytes() for path in (pack / "manifest.json", pack / "index.arrow")}
    while True:
        for path, data in originals.items():
            path.unlink()
            path.write_bytes(data)
        if random.random() < 0.3:
            path = list(originals)[random.integers(2)]
            path.write_bytes(mutate(originals[path], random))
        else:
            forge(pack, scramble(random))
        try:
            data = fb.open(pack)
            shuffle = ["blocks", True][random.integers(2)]
            with fb.Loader(
                data,
                2,
                shuffle=shuffle,
                transform=transform,
                output="numpy",
                workers=0,
                memory="1GB",
            ) as loader:
                list(loader)
            data[0], data.key(0), verify(pack)
            if random.random() < 0.02:
                shutil.rmtree(work / "out", ignore_errors=True)
                unpack(open_pack(pack), work / "out")
        except fb.ForebayError:
            yield False
        else:
            yield True


def image_pack(random, work):
    fb.pack(image_folder(work / "images", 3), work / "pack")
    return fuzz_pack(random, work, T.RandomResizedCrop(8))


def flow_pack(random, work):
    flow_tree(work / "flow", {"a/1": 3, "b/2": 4}, 6, 20)
    fb.pack(work / "flow", work / "pack", max_error=0.1)
    return fuzz_pack(random, work, [T.RandomClip(2), T.RandomCrop(4)])


def row_pack(random, work):
    fb.pack((np.ones((5, 3), np.float32), np.arange(5)), work / "pack")
    return fuzz_pack(random, work, None)


def fixture_pack(name, random, work, transform):
    shutil.copytree(ROOT / "tests/fixtures" / name, work / "pack")
    return fuzz_pack(random, work, transform)


def marks_pack(random, work):
    return fixture_pack("marks-v2.fb", random, work, T.RandomResizedCrop(8))


def tiled_pack(random, work):
    return fixture_pack("tiles-v3.fb", random, work, T.RandomResizedCrop(8))


def video_packs(random, work):
    steps = [T.RandomClip(2), T.RandomCrop(4)]
    packs = [fixture_pack(n, random, work / n, steps) for n in ("packets-v2.fb", "h264-v2.fb")]
    return map(next, itertools.cycle(packs))


def frame_files(random, _):
    flow = flow_field(5, 7)
    while True:
        read, data = [(read_flo, flo(flow)), (read_npy, npy(flow))][random.integers(2)]
        try:
            assert read(data := mutate(data, random, front=20)).nbytes <= len(data)
        except images.BadMediaError:
            yield False
        else:
            yield True


def flow_decoder(random, _):
    """Mostly mutate what is inside the compression, which zstd would otherwise refuse first."""
    flow = flow_field(20, 37)
    flow[3:5, 9:20] = np.nan
    frames = [codec.encode(flow, bound) for bound in (0, 0.01, 1)]
    while True:
        data = frames[random.integers(3)]
        data = (
            mutate(data, random)
            if random.random() < 0.2
            else zstandard.compress(mutate(zstandard.decompress(data), random, front=8))
        )
        top, left = int(random.integers(20)), int(random.integers(37))
        out = np.empty(
            (2, random.integers(20 - top) + 1, random.integers(37 - left) + 1), np.float32
        )
        try:
            codec.decode_box(
                np.array(bytearray(data)), (20, 37), top, left, random.random() < 0.5, out
            )
        except images.BadMediaError:
            yield False
        else:
            yield True


def fuzz_text(random, path, seeds, use):
    def attempt():
        path.write_bytes(mistype(pick(seeds, random), random))
        use(path)

    return outcomes(attempt)


def svm_data(random, work):
    seeds = [b"+1 1:0.5 3:-2e1\n-1 2:4\n3 1:1 2:2 3:3 # note\n"]
    return fuzz_text(random, work / "data", seeds, read_data)


def svm_model(random, work):
    x, seeds = np.arange(12.0).reshape(6, 2), []
    for model in (
        fb.svm.SVC(probability=True),
        fb.svm.SVR(kernel="poly"),
        fb.svm.SVC(kernel="precomputed"),
    ):
        fb.svm.save_model(model.fit(x @ x.T / 99, [1, 1, 2, 2, 3, 3]), work / "model")
        seeds.append((work / "model").read_bytes())
    return fuzz_text(
        random, work / "model", seeds, lambda path: fb.svm.load_model(path).predict(x @ x.T)
    )


def table(random, work):
    def use(path):
        source = Table(path, 0)
        list(RowEncoder(infer(source, Given(), "y", {}), {}).encode(source, labelled=True))

    seeds = [b'a,b,y\r\n1.5,"x\n""y",p\r\n2,z,q\r\n,z,p\r\n', b"T\n\na;y\n1,5;0\n2,25;1\n"]
    return fuzz_text(random, work / "table.csv", seeds, use)


TARGETS = {
    target.__name__: target
    for target in (
        jpeg_walker,
        jpeg_crop,
        png_decoder,
        instance_masks,
        frame_files,
        flow_decoder,
        image_pack,
        flow_pack,
        row_pack,
        marks_pack,
        tiled_pack,
        video_packs,
        svm_data,
        svm_model,
        table,
        *fuzzing_sources.TARGETS,
        *fuzzing_stored.TARGETS,
        *fuzzing_tiles.TARGETS,
    )
}
SLOW = ("marks_pack", "tiled_pack", "video_packs", "path_table")


def main(count, names):
    warnings.simplefilter("ignore")
    for name in names or TARGETS:
        inputs = count // 5 if name in SLOW else count
        with tempfile.TemporaryDirectory() as work:
            cases, accepted = TARGETS[name](np.random.default_rng(0), Path(work)), 0
            for _ in range(inputs):
                faulthandler.dump_traceback_later(120, exit=True)
                accepted += next(cases)
        print(f"{name}: {inputs} inputs, {accepted} accepted", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
