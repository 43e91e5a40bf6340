"""The fuzzer's targets among the files that are packed."""

import bz2
import gzip
import io
import itertools
import lzma
import struct
import tarfile
import zipfile
import zlib

import av
import numpy as np
import pyarrow as pa
import zstandard
from fuzzing_changes import altered, altered_json, chunk, mistype, mutate, outcomes, pick
from making import encoded, npy, picture, write_files
from pycocotools import mask as coco_masks

from forebay.data.files.tars import Tar
from forebay.data.files.zips import Zip
from forebay.data.format.token_file import examine
from forebay.data.sources.catalogue import choose_source
from forebay.data.sources.coco.pixels import Canvas, Masks
from forebay.data.sources.fields import InFile
from forebay.data.sources.options import Options
from forebay.data.sources.webdataset.samples import Chosen, TarSamples
from forebay.data.tables import dates
from forebay.data.tables.schema import CALENDAR_ENTRIES, KNOTS
from forebay.media import png
from forebay.media.flow.files import read_flow
from forebay.media.video import packets
from forebay.media.video.containers import ContainerCheck
from forebay.media.video.files import open_video
from forebay.media.video.keyframes import CannotCopyError, copy_video
from forebay.media.video.remux import Playback, write_times

_MEMBERS = {"a/1.jpg": b"picture" * 9, "a/1.cls": b"3", "é/" + "long" * 30 + ".txt": b""}
_PICTURES = ["b.jpg", "s/a.jpg", "é.jpg"]
_SEGMENTATIONS = [
    [[1.5, 2.3, 9.5, 2.7, 6.1, 7.1], [2, 6, 4, 6, 3, 7.9]],
    {"size": [8, 10], "counts": [5, 10, 65]},
]


def _read_members(archive, random):
    for number, name in enumerate(archive.members.names):
        if not name.endswith("/"):
            archive.reader(number)(3 * (random.random() < 0.2), memoryview(bytearray(99)))


def zip_reader(random, work):
    seeds, path = [], work / "a.zip"
    for method, is_large in itertools.product((zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), (0, 1)):
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, data in _MEMBERS.items():
                info = zipfile.ZipInfo(name[:12])
                info.extra = struct.pack("<HHBI", 0x7075, 6, 1, 0) + b"x"
                if is_large:
                    info.extra += struct.pack("<HHQQQ", 1, 24, len(data), len(data), file.tell())
                archive.writestr(info, data, method)
        seeds.append(file.getvalue())

    def attempt():
        data = pick(seeds, random)
        if random.random() < 0.5:  # The offsets stay right, and zip64's numbers are looked up.
            at = int(random.integers(len(data)))
            data = data[:at] + pick([b"\xff" * 4, bytes(4), b"\x80/.."], random) + data[at + 4 :]
        path.write_bytes(mutate(data, random) if random.random() < 0.7 else data)
        _read_members(Zip(path, work), random)

    return outcomes(attempt, OSError)


def _class_of(members):
    return next((member for member in members if member.suffix == "cls"), None)


def tar_listing(random, work):
    """Mostly mutate a header and seal it again, or its checksum would refuse it."""
    seeds, path = [], work / "a.tar"
    for kind in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind) as tar:
            for name, data in _MEMBERS.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        seeds.append(file.getvalue()[: tar.offset])
    numbers = [
        b"\xff" * 12,
        b"\x80" + b"\x7f" * 11,
        b"\x80\0\0\0\x7f" + bytes(7),
        b"-1\0",
        b"7" * 9,
    ]
    records = [b"11 size=-9\n", b"13 mtime=nan\n", b"22 GNU.sparse.map=1,x\n", b"0 a=\n"]
    compressors = [
        gzip.compress,
        bz2.compress,
        zstandard.compress,
        lambda d: lzma.compress(d, preset=0),
    ]

    def attempt():
        data = bytearray(pick(seeds, random))
        at = 512 * int(random.integers(6))
        block = data[at : at + 512]
        place, words = pick(
            [(124, numbers), (136, numbers), (156, b"1 2 5 L K S x g".split()), (0, records)],
            random,
        )
        if random.random() < 0.5:
            word = pick(words, random)
            block[place : place + len(word)] = word
        else:
            block[:] = mutate(block, random, front=160).ljust(512, b"\0")[:512]
        if data[at + 257 : at + 262] == b"ustar":
            block[148:156] = b"%06o\0 " % (256 + sum(block[:148]) + sum(block[156:]))
        data[at : at + 512] = block
        if is_compressed := random.random() < 0.05:
            data = pick(compressors, random)(bytes(data))
        path.write_bytes(
            mutate(data, random) if random.random() < 0.1 + 0.4 * is_compressed else data
        )
        if is_compressed or random.random() < 0.5:
            _read_members(Tar(path, work), random)
        else:
            TarSamples(
                [path], lambda _, group: Chosen(group[0].name, group, _class_of(group))
            ).keys()

    return outcomes(attempt)


def _with_pictures(work):
    return write_files(work / "images", dict.fromkeys(_PICTURES, encoded(picture(8, 10))))


def _take_values(source):
    for index in range(len(source.listing.keys)):
        source.describe_sample(index)
        for value in source.values(index):
            if isinstance(value, InFile):
                value.read()


def coco_file(random, work):
    folder, path = _with_pictures(work), work / "a.json"
    document = {
        "images": [
            {"id": at, "file_name": name, "height": 8, "width": 10}
            for at, name in enumerate(_PICTURES[:2])
        ],
        "annotations": [
            {"id": at, "image_id": at, "category_id": 3, "bbox": [1, 2, 3.5, 4], "iscrowd": at}
            | {"area": 9.5, "segmentation": shape, "keypoints": [1, 2, 2], "caption": "a cat"}
            for at, shape in enumerate(_SEGMENTATIONS)
        ],
        "categories": [{"id": 3, "name": "café"}, {"id": 1, "name": "person"}],
    }
    fields = {name: name for name in ("masks", "keypoints", "area", "caption")}

    def attempt():
        path.write_bytes(altered_json(document, random))
        _take_values(choose_source(folder, Options(annotations=path, fields=fields)))

    return outcomes(attempt)


def coco_segmentations(random, work):
    blob = np.asfortranarray(random.random((8, 10)) < 0.2, np.uint8)
    runs = coco_masks.encode(blob)["counts"]
    image = encoded(picture(8, 10))

    def attempt():
        if random.random() < 0.5:
            shape = altered(pick(_SEGMENTATIONS, random), random)
        else:
            counts = mistype(runs, random, [b"o", b"O", b"0", b"oooooo?", b"PPPPPP2", b"oooooO"])
            shape = {"size": [8, 10], "counts": counts.decode("latin-1")}
        Masks(([("an annotation", shape)], Canvas((8, 10), False, True)), work).value_from(image)

    return outcomes(attempt)


def path_table(random, work):
    folder, path = _with_pictures(work), work / "a.csv"
    fields = {"image": "path", "label": "y", "age": "n"}
    cases = [
        ('path,y,n\nb.jpg,cat,1\n"s\\a",dog,2.5\né.JPG,cat,\n', {"fields": fields}),
        ("path;y\r\nb;0\r\nimages/s/a.jpg;2\r\n", {"target": ("y",)}),
        ("path\ty\tn\nb.jpg\t0.5\ttrue\né\t1\tfalse\n", {"target": ("y", "n")}),
    ]

    def attempt():
        text, options = pick(cases, random)
        path.write_bytes(mistype(text.encode(), random))
        _take_values(choose_source(path, Options(root=folder, **options)))

    return outcomes(attempt)


def token_header(random, work):
    tokens, path = np.arange(300, 440, dtype="<u2"), work / "tokens"
    llmc = struct.pack("<iii", 20240520, 1, len(tokens)).ljust(1024, b"\0")
    seeds = [
        npy(tokens),
        npy(tokens.astype(">i4")[None]),
        llmc + tokens.tobytes(),
        tokens.tobytes(),
    ]
    words = [
        b"-",
        b"-1,-",
        b"0",
        b"True,",
        b"(",
        b"[",
        b"{",
        b"'",
        b",",
        b"\\",
        b"O",
        b"\n ",
        b"9L",
    ]

    def attempt():
        data = pick(seeds, random)
        head = mistype(data[:80], random, words)
        if random.random() < 0.7:
            head = head.ljust(80)[:80]
        path.write_bytes(head + data[80:])
        file = examine(path, pick([None, tokens.dtype], random))
        assert file.tokens >= 0
        assert file.nbytes == path.stat().st_size

    return outcomes(attempt)


def kitti_flow(random, _):
    rows = random.integers(256, size=(5, 1 + 7 * 6), dtype=np.uint8)
    rows[:, 0] = range(5)
    head = struct.pack(">IIBB3x", 7, 5, 16, 2)

    def attempt():
        which = random.integers(4)

        def spoiled(number, data):
            return mutate(data, random) if which == number else data

        stream = spoiled(0, zlib.compress(spoiled(1, rows.tobytes())))
        chunks = chunk(b"IHDR", spoiled(2, head)) + chunk(b"IDAT", stream) + chunk(b"IEND", b"")
        assert read_flow(spoiled(3, png.SIGNATURE + chunks)).shape[2] == 2

    return outcomes(attempt)


def date_cells(random, _):
    """A column takes little longer than a cell, so cells are read a hundred at a time."""
    seeds = [b"2021-03-04T05:06:07.5+01:00", b"Thu, 31/12/99 11:59 pm", b"4th March 2021", b"12:30"]
    seeds += [b"Feb 29, 2020", b"20210304", b"2021-03", b"sept 0001"]
    words = [
        b"0",
        b"00",
        b"9",
        b"99",
        b"9" * 400,
        b"-",
        b"/",
        b":",
        b" ",
        b".",
        b"may",
        "٣".encode(),
    ]
    while True:
        cells = [mistype(pick(seeds, random), random, words) for _ in range(100)]
        days = dates.as_days(pa.array([cell.decode(errors="replace") for cell in cells]))
        known = days[np.isfinite(days)]
        for period, knots in KNOTS.items():
            phase = dates.phase(known, period)
            assert ((phase >= 0) & (phase < knots)).all()
        assert np.isin(dates.calendar(known), range(1, CALENDAR_ENTRIES + 1)).all()
        yield from np.isfinite(days).any(axis=0).tolist()


def _video_files():
    seeds = []
    for kind, codec, options in [
        ("mp4", "libx264", {}),
        ("mp4", "mpeg4", {"movflags": "frag_keyframe+empty_moov"}),
        ("webm", "libvpx", {}),
        ("webm", "libvpx", {"live": "1"}),
        ("avi", "mpeg4", {}),
        ("flv", "flv", {}),
        ("asf", "wmv2", {}),
        ("ogg", "libvpx", {}),
        ("mpeg", "mpeg1video", {}),
        ("mpegts", "mpeg2video", {}),
    ]:
        with av.open(file := io.BytesIO(), "w", kind, {"fflags": "bitexact", **options}) as out:
            stream = out.add_stream(codec, 25, width=16, height=16)
            for seed in range(3):
                out.mux(stream.encode(av.VideoFrame.from_ndarray(picture(16, 16, seed), "rgb24")))
            out.mux(stream.encode())
        seeds.append(file.getvalue())
    return seeds


def video_layout(random, _):
    seeds = _video_files()
    while True:
        layout = ContainerCheck(io.BytesIO(mutate(pick(seeds, random), random, front=60)))
        yield not any([layout.is_cut(), layout.ends_blank(), layout.hole()])


def video_copy(random, _):
    """FFmpeg passes on much of a damaged file's times, flags and sizes."""
    seeds = _video_files()

    def attempt():
        with open_video(mutate(pick(seeds, random), random)) as video:
            try:
                coded = copy_video(video, pick([None, 10], random))
            except CannotCopyError:  # The packer encodes such a video again.
                return
            write_times(
                Playback(video.container.format.name, video.stream.time_base), coded.packets
            )
        assert packets.parse(np.frombuffer(b"".join(packets.lay_out(coded)[0]), np.uint8))

    return outcomes(attempt)


TARGETS = (
    zip_reader,
    tar_listing,
    coco_file,
    coco_segmentations,
    path_table,
    token_header,
    kitti_flow,
    date_cells,
    video_layout,
    video_copy,
)
