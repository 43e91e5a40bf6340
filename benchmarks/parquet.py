"""Photographs in Parquet, read in place, beside Hugging Face's `datasets` in streaming mode."""

import shutil
from functools import partial

import harness
import pyarrow.parquet
from harness import WORK, alternate, isolated, rate, report, report_ratio, steady_rate
from images import BATCH, steps

import forebay as fb
from forebay import transforms as T

PLACE = WORK / "parquet"
FILES, ROWS_A_GROUP = 4, 100
# Most of the Hub's files use Snappy. Gzip changes every byte, so its row groups must be inflated.
SHUFFLES = {"snappy": True, "gzip": "blocks"}


def write_sources():
    import datasets

    paths = sorted(harness.photo_folder("photos", 10).rglob("*.jpg"))
    # Parquet would store a repeated file once, so each gets other bytes after its end.
    files = [{"bytes": path.read_bytes() + b"%d" % n} for n, path in enumerate(paths)]
    cells = {"image": files, "label": [int(path.parent.name[5:]) for path in paths]}
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(num_classes=10)}
    table = datasets.Dataset.from_dict(cells, datasets.Features(features)).data.table
    shutil.rmtree(PLACE, ignore_errors=True)
    rows = -(-len(table) // FILES)
    for codec in SHUFFLES:
        (PLACE / codec).mkdir(parents=True)
        for number in range(FILES):
            path, part = PLACE / codec / f"{number}.parquet", table.slice(number * rows, rows)
            pyarrow.parquet.write_table(part, path, ROWS_A_GROUP, compression=codec)
        fb.pack(PLACE / codec, PLACE / f"{codec}.fb", copy=False)


def our_rate(codec):
    options = {"shuffle": SHUFFLES[codec], "workers": 2, "transform": steps(T, "train")}
    loader = fb.Loader(PLACE / f"{codec}.fb", BATCH, **options)
    return rate(lambda: (len(x) for x, _ in loader), 2)


def datasets_rate(codec):
    import datasets
    from torch.utils.data import DataLoader
    from torchvision.transforms import v2

    transform = v2.Compose([*steps(v2, "train"), v2.PILToTensor()])
    files = sorted(map(str, (PLACE / codec).iterdir()))
    # It is fastest with one file at a time, and with no ends of epochs, at which it may sleep.
    data = datasets.IterableDataset.from_parquet(files)
    data = data.shuffle(seed=0, buffer_size=ROWS_A_GROUP, max_buffer_input_shards=1).repeat(None)
    data = data.map(lambda row: {"image": transform(row["image"])})
    loader = DataLoader(data, BATCH, num_workers=2, persistent_workers=True)
    return steady_rate(loader, lambda batch: len(batch["label"]), 3)


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def in_place():
    isolated(write_sources)
    for codec in SHUFFLES:
        share = size(PLACE / f"{codec}.fb") / size(PLACE / codec)
        report(f"Parquet in place, {codec}: index over source", share, most=0.06)
        runs = {run: partial(isolated, run, codec) for run in (our_rate, datasets_rate)}
        name = f"Parquet in place, {codec}: images a second over datasets"
        report_ratio(name, *alternate(runs).values(), least=3)
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    harness.main(in_place)
