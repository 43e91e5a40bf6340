"""From a path to a `Store`."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

import numpy as np
import xxhash

from forebay._system.remote import REQUESTS_AT_ONCE, Location, Url
from forebay.data import destination, manifest
from forebay.data.disk_cache import DiskCache, download
from forebay.data.fields import has_rows
from forebay.data.index import Index
from forebay.data.record import MOST_FILE_BYTES
from forebay.data.rows import RowLayout
from forebay.data.sources.image_folder import ImageFolder
from forebay.data.sources.kinds import folder_kind
from forebay.data.sources.options import Options
from forebay.data.store import Store
from forebay.data.tables.expanding import Expander, stored_fields
from forebay.data.tables.spec import FILES, spec_from
from forebay.errors import DataError, UsageError

CacheSettings: TypeAlias = tuple[Path, int] | None
"""The folder and the limit of a disk cache."""


def _is_there(path: Location) -> bool:
    return path.is_symlink() or path.exists()


def open_store(path: Location, caching: CacheSettings = None) -> Store:
    if isinstance(path, Url) and path.is_web:
        if not (path / manifest.NAME).exists():
            raise DataError(
                f"{path / manifest.NAME} does not exist.\nOn a web server only a pack can be "
                "opened. Give the address of its folder, or pack the source first."
            )
        return open_pack(path, caching=caching)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_dir():
        raise DataError(f"{path} is a file. Give a pack or a folder of images, or pack it first.")
    # A folder of images may have a manifest.json of its own.
    signs = (manifest.INDEX_NAME, manifest.shard_name(0), destination.WORK)
    if any(_is_there(path / name) for name in signs):
        return open_pack(path, caching=caching)
    if caching:
        raise UsageError(f"cache_dir is for packs, and {path} is none. Pack it first.")
    if (kind := folder_kind(path)) != "images":
        raise DataError(
            f"{path} is a folder of {kind} files, which must be packed to be loaded.\nUse fb.pack, "
            "or forebay pack SOURCE DEST."
        )
    return _open_folder(path)


def open_pack(path: Location, *, check_shards: bool = True, caching: CacheSettings = None) -> Store:
    if not _is_there(path / manifest.NAME):
        if (path / destination.WORK).exists():
            raise DataError(f"{path} is only partly packed.\nRun the same pack again to finish it.")
        fault = f"is not a pack: it has no {manifest.NAME}" if path.exists() else "does not exist"
        raise DataError(f"{path} {fault}.")
    described = manifest.read_manifest(path)
    cache = DiskCache(*caching, path, described) if caching and isinstance(path, Url) else None
    index = _index(path, described, cache)
    content = sorted((name, column.checksum) for name, column in described.columns.items())
    rows = None
    if has_rows(described.fields):
        rows = _row_layout(path, described)
        content.append(("rows", described.source.fingerprint))
    if check_shards:
        _check_shards(path, described.shard_bytes)
    return Store(
        path.absolute(),
        described.samples,
        described.fields,
        described.classes,
        index.columns,
        index.keys,
        np.array(described.shard_bytes, np.int64),
        manifest.digest(json.dumps(content).encode()),
        described,
        index,
        rows,
        _expander(path, described) if described.table else None,
        cache,
    )


def _index(path: Location, described: manifest.Manifest, cache: DiskCache | None) -> Index:
    if isinstance(path, Path):
        return Index(path, described, path / manifest.INDEX_NAME)
    if cache and cache.index:
        return Index(path, described, cache.index)
    with tempfile.TemporaryDirectory(prefix="forebay-", ignore_cleanup_errors=True) as folder:
        nbytes = manifest.open_member(path / manifest.INDEX_NAME).size
        download(path / manifest.INDEX_NAME, nbytes, local := Path(folder, manifest.INDEX_NAME))
        return Index(path, described, local)


def _expander(path: Location, described: manifest.Manifest) -> Expander:
    place = path / manifest.NAME
    if len(described.table) == len(FILES):
        spec = spec_from(described.table, [f"{name} in {place}" for name in FILES])
        if (described.fields, described.classes) == (stored_fields(spec), spec.classes):
            return Expander.of(spec)
    raise manifest.damaged(place, "its features do not fit its rows")


def _row_layout(path: Location, described: manifest.Manifest) -> RowLayout:
    rows = RowLayout(described.fields, described.samples, max(described.shard_rows, 1))
    sizes = described.shard_bytes
    if not (
        rows.shards == len(sizes)
        and rows.stride * rows.shard_rows <= 4 * MOST_FILE_BYTES - 1
        and set(sizes[:-1]) <= {rows.shard_bytes(0)}
        and sizes[-1] == rows.shard_bytes(len(sizes) - 1)
    ):
        raise manifest.damaged(path / manifest.NAME, "its rows do not fill its shards")
    return rows


def _check_shards(folder: Location, sizes: list[int]) -> None:
    names = list(map(manifest.shard_name, range(len(sizes))))
    if isinstance(folder, Url) and folder.is_web:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(check_shard, (folder / name for name in names), sizes))
    else:
        listed = {entry.name: entry for entry in folder.iterdir()}  # One request has every size.
        for name, nbytes in zip(names, sizes, strict=True):
            check_shard(listed.get(name, folder / name), nbytes)


def check_shard(path: Location, nbytes: int) -> None:
    if (size := manifest.open_member(path).size) != nbytes:
        fault = "it is cut short" if size < nbytes else "it has grown"
        raise manifest.damaged(path, f"{fault}, with {size:,} bytes in place of {nbytes:,}")


def _open_folder(path: Location) -> Store:
    source = ImageFolder(path, Options())
    listing, (image, label) = source.listing, source.fields
    sizes = np.ascontiguousarray(listing.sizes)
    if sizes.max() > MOST_FILE_BYTES:
        raise DataError(f"{source.place(int(sizes.argmax()))} is larger than the limit of 2 GiB.")
    zeros = np.broadcast_to(np.int64(0), sizes.shape)
    columns = dict.fromkeys(["offset", "checksum", *image.columns], zeros)
    columns |= {"shard": np.arange(len(sizes)), "length": sizes, image.column("size"): sizes}
    columns[label.name] = listing.labels
    state = xxhash.xxh3_64()
    for facts in (listing.keys.data, sizes, listing.labels):
        state.update(facts.tobytes())
    return Store(
        path.absolute(),
        len(sizes),
        source.fields,
        listing.classes,
        columns,
        listing.keys,
        sizes,
        state.hexdigest(),
    )
