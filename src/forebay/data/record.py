"""A record: the adjacent tar members that hold one sample, and its row of the index."""

import tarfile

import xxhash

from forebay._system.sizes import GIB, format_size
from forebay.data.manifest import Field
from forebay.media.images import BadMediaError, StoredImage

MOST_RECORD_BYTES = 2 * GIB
CROP_SUFFIX = "fbcrop"
END_OF_SHARD = bytes(2 * tarfile.BLOCKSIZE)
IMAGE_COLUMNS = ("start", "size", "height", "width", "crop_start", "crop_size")

checksum = xxhash.xxh64_intdigest


def check_size(nbytes: int) -> None:
    if nbytes > MOST_RECORD_BYTES:
        raise BadMediaError(f"is too large: {format_size(nbytes)}, and a record's limit is 2 GiB")


class Record:
    """A record under construction. Members are named by number, as dots confuse WebDataset."""

    def __init__(self, number: int) -> None:
        self._number = number
        self.pieces: list[bytes] = []
        self.length = 0
        self.columns: dict[str, int] = {}

    def add(self, suffix: str, data: bytes) -> int:
        """Append a member. Returns where its data starts in the record."""
        member = tarfile.TarInfo(f"{self._number:09d}.{suffix}")
        member.size = len(data)
        header = member.tobuf(tarfile.GNU_FORMAT, "utf-8")
        start, padding = self.length + len(header), -len(data) % tarfile.BLOCKSIZE
        self.pieces += header, data, bytes(padding)
        self.length = start + len(data) + padding
        check_size(self.length)
        return start

    def add_image(self, field: Field, suffix: str, image: StoredImage) -> None:
        start = self.add("jpg" if image.reencoded else suffix.lower(), image.data)
        crop_start = self.add(CROP_SUFFIX, image.crop_index) if image.crop_index else 0
        values = (
            start,
            len(image.data),
            image.height,
            image.width,
            crop_start,
            len(image.crop_index),
        )
        self.columns.update(zip(map(field.column, IMAGE_COLUMNS), values, strict=True))

    def checksum(self) -> int:
        state = xxhash.xxh64()
        for piece in self.pieces:
            state.update(piece)
        return state.intdigest()
