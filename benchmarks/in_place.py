"""Photographs read where they lie, beside a copy of them and beside WebDataset."""

import shutil
import tarfile
from functools import partial
from io import BytesIO

import harness
from harness import WORK, alternate, isolated, rate, report, report_ratio
from images import BATCH, forebay_rate, prepared, steps
from outside import drop_cache
from PIL import Image
from remote import serve, storage_options, webdataset_rate

import forebay as fb

TARS = 8


def as_tars(folder):
    """The folder's photographs as WebDataset tars, sorted by class."""
    tars = folder.with_name(f"{folder.name}-tars")
    if not tars.exists():
        photos, aside = sorted(folder.rglob("*.jpg")), tars.with_suffix(".partial")
        aside.mkdir(exist_ok=True)
        for shard in range(TARS):
            with tarfile.open(aside / f"{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for number in range(shard * len(photos) // TARS, (shard + 1) * len(photos) // TARS):
                    label = b"%d" % int(photos[number].parent.name.removeprefix("class"))
                    for ending, data in (("jpg", photos[number].read_bytes()), ("cls", label)):
                        member = tarfile.TarInfo(f"{number:06d}.{ending}")
                        member.size = len(data)
                        tar.addfile(member, BytesIO(data))
        aside.rename(tars)
    return tars


def in_place(source):
    fb.pack(source, pack := source.with_name(f"{source.name}-in-place.fb"), copy=False)
    return pack


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def small_photos():
    """The photographs at about 50 kB, where each sample's fixed cost counts most."""
    folder = WORK / "photos-small"
    if not folder.exists():
        (aside := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        for photo in (prepared("photos")[0] / "class000").iterdir():
            image = Image.open(photo).convert("RGB")
            image.thumbnail((500, 500))
            image.save(aside / photo.name, quality=85)
        shutil.copytree(aside, folder / "class000")
        shutil.rmtree(aside)
    return folder


def index():
    folder = prepared("photos")[0]
    for source in (folder, as_tars(folder), small_photos()):
        share = size_of(pack := in_place(source)) / size_of(source)
        detail = f"{size_of(source) / len(fb.open(pack)) / 1000:.0f} kB a photograph"
        report(f"{source.name}: the index's share of the source", share, most=0.06, detail=detail)


def cold_rate(pack, source):
    """The budget holds a small part of the data, so that most reads go to the disk."""
    drop_cache(pack)
    drop_cache(source)
    transform = steps(fb.transforms, "train")
    loader = fb.Loader(pack, BATCH, shuffle=True, workers=2, transform=transform, memory="80MB")
    return rate(lambda: (len(y) for _, y in loader), 2)


def local():
    folder, copy = prepared("photos")
    sources = {"copy": copy, "tars": as_tars(folder), "folder": folder}
    packs = {name: in_place(path) if path != copy else copy for name, path in sources.items()}
    warm = alternate({n: partial(isolated, forebay_rate, packs[n], "train", 2) for n in packs})
    report_ratio("tars in place: over a copy", warm["tars"], warm["copy"], least=0.95)
    report_ratio("a folder in place: over a copy", warm["folder"], warm["copy"], least=0.85)
    cold = alternate({n: partial(isolated, cold_rate, packs[n], sources[n]) for n in packs}, 1)
    report_ratio("tars in place, from the disk: over a copy", cold["tars"], cold["copy"])
    report_ratio("a folder in place, from the disk: over a copy", cold["folder"], cold["copy"])


def remote_rate(pack, name, endpoint):
    data = fb.open(pack, root=f"s3://bucket/{name}", storage_options=storage_options(endpoint))
    transform = steps(fb.transforms, "train")
    loader = fb.Loader(data, BATCH, shuffle="blocks", workers=2, transform=transform)
    return rate(lambda: (len(y) for _, y in loader))


def object_storage():
    tars, endpoint = as_tars(prepared("photos")[0]), serve()
    runs = {
        "ours": partial(isolated, remote_rate, in_place(tars), tars.name, endpoint),
        "peer": partial(isolated, webdataset_rate, tars.name, endpoint),
    }
    rates = alternate(runs)
    report_ratio("tars in place, 30 ms a request: over WebDataset", *rates.values(), least=4)


if __name__ == "__main__":
    harness.main(index, local, object_storage)
