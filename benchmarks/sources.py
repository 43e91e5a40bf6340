"""The same photographs from each kind of source: packing, and loading what was packed."""

import csv
import json
import shutil
import tarfile
import time
import zipfile
from functools import partial

import harness
import outside
import pyarrow as pa
import pyarrow.parquet
from harness import WORK, alternate, isolated, rate, report, report_ratio
from images import BATCH, make_loader, steps
from PIL import Image

import forebay as fb

PLACE = WORK / "sources"
KINDS = ("parquet", "dataset", "webdataset", "zip", "tar.gz", "csv", "coco", "generator")


def photos():
    folder = harness.photo_folder("photos", 10)
    paths = sorted(folder.rglob("*.jpg"))
    return folder, paths, [int(path.parent.name[5:]) for path in paths]


def write_sources():
    import datasets
    import webdataset

    datasets.disable_progress_bars()
    folder, paths, labels = photos()
    names = [str(path.relative_to(folder)) for path in paths]
    shutil.rmtree(PLACE, ignore_errors=True)
    PLACE.mkdir()
    # Parquet would store a repeated file once, so each gets other bytes after its end.
    files = [{"bytes": path.read_bytes() + b"%d" % n} for n, path in enumerate(paths)]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)}
    data = datasets.Dataset.from_dict(
        {"image": files, "label": labels}, datasets.Features(features)
    )
    data.to_parquet(PLACE / "train.parquet")
    data.save_to_disk(PLACE / "dataset")
    with zipfile.ZipFile(PLACE / "train.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, name in zip(paths, names, strict=True):
            archive.write(path, name)
    with tarfile.open(PLACE / "train.tar.gz", "w:gz", compresslevel=6) as archive:
        archive.add(folder, "train")

    with webdataset.TarWriter(str(PLACE / "shard.tar")) as writer:
        for n, (path, label) in enumerate(zip(paths, labels, strict=True)):
            writer.write(
                {"__key__": str(n), "jpg": path.read_bytes(), "cls": label, "txt": "a cat"}
            )
    with (PLACE / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "breed"), *zip(names, labels, strict=True)])
    images, objects = [], []
    for n, (path, name) in enumerate(zip(paths, names, strict=True)):
        width, height = Image.open(path).size
        images.append({"id": n, "file_name": name, "width": width, "height": height})
        for k in range(7):
            box = {"bbox": [20 * k, 30, 200, 100], "area": 20_000, "iscrowd": 0}
            objects.append({"id": len(objects), "image_id": n, "category_id": 1, **box})
    coco = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    (PLACE / "coco.json").write_text(json.dumps(coco))


def source_of(kind):
    folder, paths, labels = photos()
    if kind == "dataset":
        import datasets

        return datasets.load_from_disk(PLACE / "dataset"), {}
    return {
        "folder": (folder, {}),
        "parquet": (PLACE / "train.parquet", {}),
        "webdataset": (
            PLACE / "shard.tar",
            {"fields": {"image": "jpg", "caption": "txt", "label": "cls"}},
        ),
        "zip": (PLACE / "train.zip", {}),
        "tar.gz": (PLACE / "train.tar.gz", {}),
        "csv": (PLACE / "train.csv", {"root": folder, "target": "breed"}),
        "coco": (folder, {"annotations": PLACE / "coco.json"}),
        "generator": (zip(map(fb.Image, paths), labels, strict=True), {}),
    }[kind]


def packing_rate(kind):
    """Each source is packed twice in a process, and the second is timed: imports are not."""
    for _ in range(2):
        shutil.rmtree(dest := PLACE / f"{kind}.fb", ignore_errors=True)
        source, options = source_of(kind)
        started = time.perf_counter()
        samples = len(fb.pack(source, dest, workers=2, **options))
    return samples / (time.perf_counter() - started)


def loading_rate(kind):
    loader = make_loader(str(PLACE / f"{kind}.fb"))
    return rate(lambda: (len(b["image"] if isinstance(b, dict) else b[0]) for b in loader), 2)


def datasets_rate():
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    transform = v2.Compose([*steps(v2, "train"), v2.PILToTensor()])

    def apply(rows):
        return {"image": [transform(image) for image in rows["image"]], "label": rows["label"]}

    data = source_of("dataset")[0].with_transform(apply)
    loader = DataLoader(data, BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    return rate(lambda: (len(batch["label"]) for batch in loader))


def packing():
    write_sources()
    rates = alternate({kind: partial(isolated, packing_rate, kind) for kind in ("folder", *KINDS)})
    for kind in KINDS:
        report_ratio(f"packing {kind}: over the folder", rates[kind], rates["folder"], least=0.7)


def loading():
    runs = {kind: partial(isolated, loading_rate, kind) for kind in ("folder", *KINDS)}
    rates = alternate({"datasets": partial(isolated, datasets_rate), **runs})
    for kind in KINDS:
        report_ratio(f"loading {kind}: over the folder's", rates[kind], rates["folder"], least=0.9)
    report_ratio("packed: over datasets", rates["dataset"], rates["datasets"], least=5)


def packing_growth(path):
    fb.pack(PLACE / "train.parquet", PLACE / "warm.fb")
    with outside.growth() as grown:
        fb.pack(path, PLACE / "large.fb")
    shutil.rmtree(PLACE / "large.fb")
    shutil.rmtree(PLACE / "warm.fb")
    return grown[0]


def row_group():
    """One row group of a gigabyte, as pyarrow writes it by default."""
    paths = photos()[1][:192]
    count = 2**30 // (sum(path.stat().st_size for path in paths) // len(paths))
    files = (paths[n % len(paths)].read_bytes() + b"%d" % n for n in range(count))
    table = pa.table({"image": pa.array(files, pa.binary()), "label": [0] * count})
    pa.parquet.write_table(table, path := PLACE / "large.parquet")
    del table
    report("a row group of 1 GiB: memory in MB", isolated(packing_growth, path) / 1e6)
    path.unlink()


if __name__ == "__main__":
    harness.main(packing, loading, row_group)
