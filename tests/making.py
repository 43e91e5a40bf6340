"""Data for the tests, and independent ways to read it."""

import io
import json
import struct
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import numpy as np
import xxhash
from hypothesis import strategies as st
from PIL import Image

import forebay as fb
from forebay import transforms as T

ROOT = Path(__file__).parents[1]


def picture(height, width, seed=0, noise=20):
    """Colours that vary smoothly, with sharp edges and grain."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC)).astype(int)
    pixels[height // 3 : height // 2, width // 4 : width // 2] = random.choice([0, 255], 3)
    return (pixels + random.integers(-noise, noise + 1, pixels.shape)).clip(0, 255).astype(np.uint8)


def encoded(pixels, kind="JPEG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def pillow(source):
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        return np.array(image.convert("RGB"))


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def read_files(root):
    files = (path for path in sorted(root.rglob("*")) if path.is_file())
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in files}


def image_folder(root, count, classes=2, side=96):
    files = {
        f"class{number % classes}/{number:04d}.jpg": encoded(
            picture(side + number % 7, side + 5 * (number % 9), number),
            quality=92,
            subsampling=number % 3,
        )
        for number in range(count)
    }
    return write_files(root, files)


def flow_field(height, width, seed=0):
    """Smooth motion of a few pixels, H×W×2."""
    return ((picture(height, width, seed, noise=0)[..., :2] - 127.3) / 19).astype(np.float32)


def flo(flow):
    return b"PIEH" + struct.pack("<ii", flow.shape[1], flow.shape[0]) + flow.astype("<f4").tobytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def flow_tree(root, lengths, height=40, width=50):
    """A folder of `.flo` files for each named video. Returns the videos."""
    videos = {
        name: np.stack([flow_field(height, width, 100 * seed + n) for n in range(length)])
        for seed, (name, length) in enumerate(lengths.items())
    }
    write_files(
        root,
        {
            f"{name}/f{n + 1}.flo": flo(frame)
            for name in videos
            for n, frame in enumerate(videos[name])
        },
    )
    return videos


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def index_table(pack):
    import pyarrow as pa

    return pa.ipc.open_file((pack / "index.arrow").read_bytes()).read_all()


def damage_record(pack, index):
    row = index_table(pack).slice(index, 1).to_pylist()[0]
    flip_byte(pack / f"shard-{row['shard']:05d}.tar", row["offset"] + row["length"] // 2)


def forge(pack, change):
    """Let `change(manifest, columns)` alter a pack, then forge its checksums."""
    manifest = json.loads((pack / "manifest.json").read_text())
    index = bytearray((pack / "index.arrow").read_bytes())
    described = dict(manifest["columns"])
    columns = {
        name: np.frombuffer(index, column["type"], column["count"], column["offset"])
        for name, column in described.items()
    }
    change(manifest, columns)
    for name, values in columns.items():
        described[name]["checksum"] = xxhash.xxh3_64_hexdigest(values.tobytes())
    manifest["index_checksum"] = xxhash.xxh3_64_hexdigest(index)
    del manifest["checksum"]
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    manifest["checksum"] = xxhash.xxh3_64_hexdigest(canonical.encode())
    (pack / "index.arrow").write_bytes(index)
    (pack / "manifest.json").write_text(json.dumps(manifest))


def epoch_indices(data, batch_size=10, **options):
    with fb.Loader(data, batch_size, with_index=True, output="numpy", **options) as loader:
        return [batch[-1].tolist() for batch in loader]


def python(code, *arguments, **options):
    """Run code in a new interpreter, which must succeed. Returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def forebay(*arguments, status=0, **options):
    """Run the command, which must end with `status` and show no traceback."""
    command = [sys.executable, "-m", "forebay", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def events(run, kind):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == kind]


def weights(run):
    import safetensors.numpy

    return safetensors.numpy.load_file(run / "model/model.safetensors")


def people(count, seed=0):
    """Rows of a table, header first, in which `rich` follows from the others."""
    random = np.random.default_rng(seed)
    rows = [["id", "age", "height", "job", "rich"]]
    for number in range(count):
        age, job = int(random.integers(18, 80)), str(random.choice(["cook", "judge", "pilot"]))
        rich = "yes" if job == "judge" or age > 65 else "no"
        rows.append([f"p{number}", age, round(random.normal(1.7, 0.1), 2), job, rich])
    return rows


def write_table(path, rows, separator=","):
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))
    return path


def tiny_model(classes):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, classes))


_sides = st.tuples(st.integers(16, 70), st.integers(16, 70))
geometric_steps = st.one_of(
    st.builds(T.Resize, _sides | st.integers(16, 70), st.just("nearest")),
    st.builds(T.RandomResizedCrop, _sides, st.just((0.3, 1)), interpolation=st.just("nearest")),
    st.builds(T.CenterCrop, _sides),
    st.builds(T.RandomCrop, _sides, st.integers(0, 5), st.just(True)),
    st.just(T.RandomHorizontalFlip()),
    st.just(T.RandomVerticalFlip()),
    st.builds(T.Pad, st.tuples(*[st.integers(0, 9)] * 4)),
    st.just(T.RandomZoomOut(side_range=(1, 2))),
    st.just(T.ScaleJitter((50, 60), (0.6, 1.5), "nearest")),
    st.just(T.RandomShortestSize((24, 40), 70, "nearest")),
    st.just(T.RandomResize(20, 60, "nearest")),
    st.just(T.RandomAffine(40, (0.2, 0.1), (0.7, 1.3), (-10, 10, -10, 10))),
    st.builds(T.RandomRotation, st.just(180), expand=st.booleans()),
    st.just(T.RandomPerspective(0.2, 0.8, "nearest")),
)
