"""A pack or an unpacked folder, as one thing: columns that say where each sample's bytes are."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from forebay._system.arrays import Array, Bytes
from forebay._system.reading import File
from forebay.data import destination, manifest, record
from forebay.data.index import Index
from forebay.data.manifest import Field, Manifest
from forebay.data.skipping import bad_sample
from forebay.data.sources.image_folder import ImageFolder
from forebay.data.sources.options import Options
from forebay.data.strings import Strings
from forebay.errors import DataError
from forebay.media.images import BadMediaError


@dataclass(frozen=True, eq=False)
class Store:
    """The columns are those of a pack's index.

    In a folder each file counts as a shard, nothing has a checksum, and images have the height 0
    until they are read.
    """

    path: Path
    fields: list[Field]
    classes: list[str]
    columns: dict[str, Array]
    keys: Strings
    file_sizes: Array
    identity: str
    """Equal for two stores that hold the same samples in the same order."""
    manifest: Manifest | None = None
    index: Index | None = None

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def labels(self) -> Array:
        return self.columns[self.fields[1].name]

    @property
    def nbytes(self) -> int:
        return int(self.file_sizes.sum()) + (self.manifest.index_bytes if self.manifest else 0)

    @property
    def index_bytes(self) -> int:
        """The memory that looking samples up takes. A pack's keys stay on disk."""
        columns = sum(values.nbytes for values in self.columns.values() if values.strides[0])
        return columns + (0 if self.manifest else self.keys.offsets.nbytes + self.keys.data.nbytes)

    def take(self, name: str, indices: Array | slice) -> Array:
        return self.columns[name][indices].astype(np.int64)

    def open_file(self, number: int) -> File:
        if self.manifest:
            return File(self.path / manifest.shard_name(number), follow_links=False)
        return File(os.path.join(self.path, self.keys[number]))

    def place(self, index: int) -> str:
        """Where a person finds the sample."""
        if not self.manifest:
            return str(self.path / self.keys[index])
        shard = manifest.shard_name(int(self.columns["shard"][index]))
        return f"{self.keys[index]:.500} in {self.path / shard}"

    def bad(self, index: int, problem: object) -> DataError:
        remedy = "Run `forebay verify` on the pack" if self.manifest else "Replace the file"
        return bad_sample(self.place(index), problem, remedy)

    def read(self, index: int, file: File | None = None) -> Bytes:
        """One record, checked. Raises `BadMediaError`."""
        data = np.empty(self.columns["length"][index], np.uint8)
        try:
            file = file or self.open_file(int(self.columns["shard"][index]))
            if file.read(int(self.columns["offset"][index]), data.data) < len(data):
                raise cut_short()
        except OSError as error:
            raise unreadable(error) from None
        if self.manifest:
            self.check(index, data)
        return data

    def check(self, index: int, data: Bytes) -> None:
        if record.checksum(data.data) != self.columns["checksum"][index]:
            raise BadMediaError("is damaged: it does not match its checksum")


def unreadable(error: OSError) -> BadMediaError:
    return BadMediaError(f"cannot be read: {error.strerror}")


def cut_short() -> BadMediaError:
    return BadMediaError("is cut short: the file has shrunk since it was opened")


def open_store(path: Path) -> Store:
    if not path.is_dir():
        raise DataError(
            f"{path} is a file. Give a pack or a folder of images; tars must be packed first."
            if path.exists()
            else f"{path} does not exist."
        )
    # A folder of images may have a manifest.json of its own.
    signs = (manifest.INDEX_NAME, manifest.shard_name(0), destination.WORK)
    if any(os.path.lexists(path / name) for name in signs):
        return open_pack(path)
    return _open_folder(path)


def open_pack(path: Path, *, check_shards: bool = True) -> Store:
    if not os.path.lexists(path / manifest.NAME):
        if (path / destination.WORK).exists():
            raise DataError(f"{path} is only partly packed.\nRun the same pack again to finish it.")
        raise DataError(
            f"{path} is not a pack: it has no {manifest.NAME}."
            if path.exists()
            else f"{path} does not exist."
        )
    described = manifest.read_manifest(path)
    index = Index(path, described)
    if check_shards:
        for number, nbytes in enumerate(described.shard_bytes):
            check_shard(path / manifest.shard_name(number), nbytes)
    checksums = sorted((name, column.checksum) for name, column in described.columns.items())
    return Store(
        path.absolute(),
        described.fields,
        described.classes,
        index.columns,
        index.keys,
        np.array(described.shard_bytes, np.int64),
        manifest.digest(json.dumps(checksums).encode()),
        described,
        index,
    )


def check_shard(path: Path, nbytes: int) -> None:
    if (size := manifest.open_member(path).size) != nbytes:
        fault = "it is cut short" if size < nbytes else "it has grown"
        raise manifest.damaged(path, f"{fault}, with {size:,} bytes in place of {nbytes:,}")


def _open_folder(path: Path) -> Store:
    source = ImageFolder(path, Options())
    listing, (image, label) = source.listing, source.fields
    sizes = np.ascontiguousarray(listing.sizes)
    if sizes.max() > record.MOST_RECORD_BYTES:
        raise DataError(f"{source.place(int(sizes.argmax()))} is larger than the limit of 2 GiB.")
    zeros = np.broadcast_to(np.int64(0), sizes.shape)
    columns = dict.fromkeys(["offset", "checksum", *map(image.column, record.IMAGE_COLUMNS)], zeros)
    columns |= {"shard": np.arange(len(sizes)), "length": sizes, image.column("size"): sizes}
    columns[label.name] = listing.labels
    state = xxhash.xxh3_64()
    for facts in (listing.keys.data, sizes, listing.labels):
        state.update(facts.tobytes())
    return Store(
        path.absolute(),
        source.fields,
        listing.classes,
        columns,
        listing.keys,
        sizes,
        state.hexdigest(),
    )
