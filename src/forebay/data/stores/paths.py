import functools
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from forebay._system.remote import REQUESTS_AT_ONCE, Location, Url
from forebay.data.codecs.catalogue import has_rows
from forebay.data.files.folder_kinds import folder_kind
from forebay.data.format import destination, generations, manifest
from forebay.data.format.index import Index
from forebay.data.stores.disk_cache import DiskCache, cached_index, download
from forebay.data.stores.folder import Folder
from forebay.data.stores.in_place import InPlacePack
from forebay.data.stores.pack import Pack
from forebay.data.stores.protocol import Store
from forebay.data.stores.rows import RowPack
from forebay.data.stores.sharded import ShardFiles
from forebay.data.stores.source_files import SourceRoot
from forebay.errors import DataError, UsageError

CacheSettings: TypeAlias = tuple[Path, int] | None
"""The folder and the limit of a disk cache."""


def _is_there(path: Location) -> bool:
    return path.is_symlink() or path.exists()


def open_store(
    path: Location,
    caching: CacheSettings = None,
    root: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    as_pack = functools.partial(
        open_pack, path, caching=caching, root=root, storage_options=storage_options
    )
    if isinstance(path, Url) and path.is_web:
        if not (path / manifest.NAME).exists():
            raise DataError(
                f"{path / manifest.NAME} does not exist.\nOn a web server only a pack can be "
                "opened. Give the address of its folder, or pack the source first."
            )
        return as_pack()
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_dir():
        raise DataError(f"{path} is a file. Give a pack or a folder of images, or pack it first.")
    # A folder of images may have a manifest.json of its own.
    signs = (manifest.INDEX_NAME, manifest.shard_name(0), destination.WORK)
    if any(_is_there(path / name) for name in signs) or destination.has_index(path):
        return as_pack()
    _check_not_in_place(path, caching, root, storage_options)
    if caching:
        raise UsageError(f"cache_dir is for packs, and {path} is not one. Pack it first.")
    if (kind := folder_kind(path)) != "images":
        raise DataError(
            f"{path} is a folder of {kind} files, which must be packed to be loaded.\nUse fb.pack, "
            "or forebay pack SOURCE DEST."
        )
    return Folder(path)


def _check_not_in_place(path: Location, caching: CacheSettings, root: Any, storage: Any) -> None:
    """Refuse the arguments that only the source of a pack in place could have a use for."""
    if root is not None:
        raise UsageError(
            f"root= follows the source of a pack that was made with copy=False, and {path} is not "
            "one.\nLeave out root=."
        )
    if isinstance(path, Path) and (caching or storage):
        raise UsageError("cache_dir, disk and storage_options go with a URL.")


def open_pack(
    path: Location,
    *,
    check_shards: bool = True,
    caching: CacheSettings = None,
    root: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    generation: int | None = None,
) -> Pack | RowPack:
    """Open a pack. `root` and `storage_options` lead to the source of a pack in place.

    An earlier `generation` is opened in place of the newest, if it has not been reclaimed.
    """
    if not _is_there(path / manifest.NAME):
        if (path / destination.WORK).exists():
            raise DataError(f"{path} is only partly packed.\nRun the same pack again to finish it.")
        fault = f"is not a pack: it has no {manifest.NAME}" if path.exists() else "does not exist"
        raise DataError(f"{path} {fault}.")
    while True:
        chosen = newest = manifest.read_manifest(path)
        earlier = newest.generation if generation is None else generation
        try:
            if earlier < newest.generation and (path / generations.retired_name(earlier)).exists():
                chosen, _ = generations.read_retired(path, earlier)
            store = _open_generation(path, chosen, caching, root, storage_options)
            if check_shards:
                _check_shards(path, chosen.shard_bytes)
            return store
        except DataError:
            # An update may have committed and reclaimed since the manifest was read.
            if manifest.read_manifest(path).generation == newest.generation:
                raise


def _open_generation(
    path: Location,
    pack_manifest: manifest.Manifest,
    caching: CacheSettings,
    root: Any,
    storage_options: Mapping[str, Any] | None,
) -> Pack | RowPack:
    source = None
    if pack_manifest.root:
        source = SourceRoot.of(path, pack_manifest.root, root, storage_options)
    else:
        _check_not_in_place(path, caching, root, storage_options)
    cache = local = None
    if caching and not source:
        remote = functools.partial(manifest.open_member, path / pack_manifest.index_name)
        cache = DiskCache(*caching, pack_manifest, pack_manifest.shard_bytes, remote)
        local = cache.index
    elif caching and isinstance(path, Url):  # The size of this cache follows from the index.
        local = cached_index(caching[0], pack_manifest)
    files = ShardFiles(path.absolute(), pack_manifest.shard_bytes, cache)
    index = open_index(path, pack_manifest, local)
    store: Pack | RowPack
    if source:
        store = InPlacePack(files, pack_manifest, index, source, caching)
    else:
        store = (RowPack if has_rows(pack_manifest.spec) else Pack)(files, pack_manifest, index)
    store.reopen = functools.partial(
        reopen,
        root=source and source.folder,
        storage_options=source and source.storage,
        generation=pack_manifest.generation,
    )
    return store


def reopen(path: Location, identity: str, caching: CacheSettings, **source: Any) -> Pack | RowPack:
    store = open_pack(path, caching=caching, **source)
    if store.identity != identity:
        raise DataError(
            f"The pack {path} has been replaced since this Dataset was pickled, or updated while "
            "no process had it open.\nOpen it again with fb.open."
        )
    return store


def open_index(path: Location, pack_manifest: manifest.Manifest, cached: Path | None) -> Index:
    if isinstance(path, Path):
        return Index(path, pack_manifest, path / pack_manifest.index_name)
    if cached:
        return Index(path, pack_manifest, cached)
    with tempfile.TemporaryDirectory(prefix="forebay-", ignore_cleanup_errors=True) as folder:
        remote = manifest.open_member(path / pack_manifest.index_name)
        download(remote, local := Path(folder, manifest.INDEX_NAME))
        return Index(path, pack_manifest, local)


def _check_shards(folder: Location, sizes: list[int]) -> None:
    names = [manifest.shard_name(number) for number, nbytes in enumerate(sizes) if nbytes]
    sizes = list(filter(None, sizes))
    if isinstance(folder, Url) and folder.is_web:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(check_shard, (folder / name for name in names), sizes))
    else:
        listed = {entry.name: entry for entry in folder.iterdir()}  # One request has every size.
        for name, nbytes in zip(names, sizes, strict=True):
            check_shard(listed.get(name, folder / name), nbytes)


def lost_shards(folder: Location, sizes: list[int]) -> list[int]:
    """The numbers of the shards in use that are missing, or that have another size."""
    listed = {entry.name: entry for entry in folder.iterdir()}
    entries = (listed.get(manifest.shard_name(number)) for number in range(len(sizes)))
    return [
        number
        for number, (entry, nbytes) in enumerate(zip(entries, sizes, strict=True))
        if nbytes and (entry is None or entry.stat().st_size != nbytes)
    ]


def check_shard(path: Location, nbytes: int) -> None:
    if (size := manifest.open_member(path).size) != nbytes:
        fault = "it is cut short" if size < nbytes else "it has grown"
        raise manifest.damaged(path, f"{fault}, with {size:,} bytes in place of {nbytes:,}")
