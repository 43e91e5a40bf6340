"""Where the tokens of a file are: bare, beside Megatron's index, or behind a NumPy or llm.c header.

The content decides, not the name, since some tools write bare tokens to files called `.npy`.
"""

import io
import math
import re
import struct
import tokenize
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from forebay._system.arrays import Array
from forebay._system.remote import Location, Url, open_file
from forebay._system.terminal import count
from forebay.data.format.manifest import digest
from forebay.data.format.megatron import indexed_dtype
from forebay.errors import DataError, UsageError

DType: TypeAlias = np.dtype[Any]

_SAMPLED_BYTES = 4096
# 256 int32, of which the first three are a magic number, a version and the number of tokens.
_LLMC_BYTES, _LLMC_MAGIC = 1024, (struct.pack("<i", 20240520), struct.pack("<i", 20240801))
_SAVE = "Save the tokens with numpy.save"
_OTHER_FORMATS = {
    b"\x1f\x8b\x08": "compressed with gzip.\nDecompress it",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd.\nDecompress it",
    b"\xfd7zXZ": "compressed with xz.\nDecompress it",
    b"PK\x03\x04": f"a zip archive, as torch.save and numpy.savez write.\n{_SAVE}",
    b"\x80\x04\x95": f"a pickle.\n{_SAVE}",
    b"\x80\x05\x95": f"a pickle.\n{_SAVE}",
    b"PAR1": f"a Parquet file.\n{_SAVE}",
    b"ARROW1": f"an Arrow file.\n{_SAVE}",
    b"\x89HDF": f"an HDF5 file.\n{_SAVE}",
    b"LITPKDS": f"one of LitGPT's packed files.\n{_SAVE}",
    b"MMIDIDX": "Megatron's index of documents.\nName its .bin file, and keep the two together",
    rb".{257}ustar": "a tar archive.\nExtract it",
    rb'.{4}\x00{4}\{"': f"a safetensors file.\n{_SAVE}",
    re.escape(struct.pack("<i", 20240522)): "llm.c's questions and answers.\nLeave it out",
    b"version https://git-lfs": "a Git LFS pointer.\nFetch the file with `git lfs pull`",
}
# No vocabulary has 2**21 entries. Padding and ignored labels are -1 or -100.
_LEAST_TOKEN, _MOST_TOKEN = -100, 1 << 21
_FEWEST_JUDGED, _FEWEST_LETTERS = 128, 8


@dataclass(frozen=True)
class TokenFile:
    """A file of tokens whose header and size have been checked."""

    path: Location
    dtype: DType
    start: int
    """The bytes before the first token."""
    tokens: int
    fingerprint: str
    """A hash of the first and last tokens. Reading all of them would take too long."""

    @property
    def nbytes(self) -> int:
        return self.start + self.tokens * self.dtype.itemsize


def examine(path: Location, given: DType | None) -> TokenFile:
    try:
        if path.is_dir():
            raise DataError(f"{path} is a folder.\nName the files, as in {path / 'train-*.bin'}.")
        file = open_file(path)
        file.stop_read_ahead()

        def read(offset: int) -> bytes:
            data = bytearray(_SAMPLED_BYTES)
            return bytes(data[: file.read(offset, memoryview(data))])

        dtype, start, is_claimed = _layout(path, head := read(0), file.size, given)
        first, last = read(start) if start else head, read(max(file.size - _SAMPLED_BYTES, start))
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    for sample in (first, last) if is_claimed else ():
        if sign := _sign_of_another_dtype(np.frombuffer(sample, dtype)):
            raise DataError(
                f"{path} does not hold {dtype} tokens: {sign}.\n"
                "Pass the dtype= that it was written with. If the tokens really are so, save them "
                "with numpy.save, whose header gives the dtype."
            )
    tokens = (file.size - start) // dtype.itemsize
    return TokenFile(path, dtype, start, tokens, digest(first + last))


def _layout(path: Location, head: bytes, size: int, given: DType | None) -> tuple[DType, int, bool]:
    """The dtype, the bytes before the tokens, and whether only the caller vouches for the dtype."""
    source = f"The header of {path}"
    if head.startswith(npy.MAGIC_PREFIX):
        dtype, start = _numpy_header(path, head, size)
    elif head.startswith(_LLMC_MAGIC):
        dtype, start = _llmc_dtype(path, head, size), _LLMC_BYTES
    # Looking for an index beside each remote file would only slow down a call that has a dtype.
    elif (given is None or not isinstance(path, Url)) and (found := indexed_dtype(path, size)):
        source, dtype, start = f"The index {found[0]}", found[1], 0
    else:
        return _bare_dtype(path, head, size, given), 0, True
    if given is not None and given.name != dtype.name:
        raise UsageError(
            f"{source} says that its tokens are {dtype.name}, and dtype is "
            f"{given.name}.\nLeave dtype out."
        )
    return dtype, start, False


def _numpy_header(path: Location, head: bytes, size: int) -> tuple[DType, int]:
    try:
        is_first = npy.read_magic(stream := io.BytesIO(head)) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        raise DataError(f"The .npy header of {path} is damaged.\nReplace the file.") from None
    if dtype.kind not in "iu":
        raise DataError(
            f"{path} holds {dtype.name}, and tokens are whole numbers.\n"
            "Save them as one array of an integer dtype, such as uint16."
        )
    if sum(side > 1 for side in shape) > 1:
        raise DataError(
            f"{path} has the shape {shape}, and windows would run across its rows.\n"
            "If they are one text, save array.reshape(-1). If each row is a sample, use "
            "fb.pack((array[:, :-1], array[:, 1:]), dest)."
        )
    start, tokens = stream.tell(), math.prod(shape)
    if start % dtype.itemsize or size != start + tokens * dtype.itemsize:
        raise _wrong_size(path, tokens, size - start)
    return dtype, start


def _llmc_dtype(path: Location, head: bytes, size: int) -> DType:
    """Scripts for large vocabularies often keep GPT-2's magic number, so the size decides."""
    if size < _LLMC_BYTES:
        raise DataError(f"{path} is cut short within its llm.c header.\nReplace the file.")
    (tokens,) = struct.unpack_from("<I", head, 8)
    for name in ("<u4",) if head.startswith(_LLMC_MAGIC[1]) else ("<u2", "<u4"):
        if size == _LLMC_BYTES + tokens * np.dtype(name).itemsize:
            return np.dtype(name)
    raise _wrong_size(path, tokens, size - _LLMC_BYTES)


def _wrong_size(path: Location, tokens: int, nbytes: int) -> DataError:
    return DataError(
        f"The header of {path} promises {count(tokens, 'token')}, and {count(nbytes, 'byte')} "
        "follow it: the file is cut short, or has been added to.\nReplace the file."
    )


def _bare_dtype(path: Location, head: bytes, size: int, given: DType | None) -> DType:
    for pattern, what in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            raise DataError(f"{path} is no file of tokens: it is {what}.")
    if given is None:
        raise UsageError(
            f"{path} has no header that tells the dtype of its tokens.\n"
            'Pass the one that it was written with, such as dtype="uint16".'
        )
    if given.itemsize > 1 and _is_text(head):
        raise DataError(
            f"{path} holds text, and not {given.name} tokens.\nTokenize it and write the tokens "
            'with array.tofile or, to train on its bytes, pass dtype="uint8".'
        )
    if size % given.itemsize:
        raise DataError(
            f"{path} has {count(size, 'byte')}, which is no whole number of {given.name} tokens.\n"
            "Check dtype, and that the file is complete."
        )
    return given


def _is_text(head: bytes) -> bool:
    """Common tokens have small numbers, so the bytes of any real run have control characters."""
    text = head.decode(errors="replace")[:-1]  # The last character may be cut in two.
    is_varied = len(text) >= _FEWEST_JUDGED and len(set(text)) > _FEWEST_LETTERS
    return is_varied and not re.search(r"[\x00-\x08\x0e-\x1f\ufffd]", text)


def _sign_of_another_dtype(tokens: Array) -> str:
    if (least := int(tokens.min(initial=0))) < _LEAST_TOKEN:
        return f"it would have the token {least:,}"
    if (most := int(tokens.max(initial=0))) >= _MOST_TOKEN:
        return f"it would have the token {most:,}"
    if len(tokens) < _FEWEST_JUDGED:
        return ""
    # A wider number that is read in halves leaves next to nothing in every second one.
    low, high = sorted((tokens[0::2], tokens[1::2]), key=np.max)
    if low.max() < _MOST_TOKEN >> 16 and high.max() > 16 * low.max() and np.median(high) > 0:
        return f"every second token would be at most {low.max()}"
    # A number that is read in four or eight parts leaves the last of them zero.
    for parts in (4, 8):
        columns = [tokens[first::parts] for first in range(parts)]
        is_sparse = not all(map(np.any, columns)) and max(map(np.median, columns)) > 0
        if is_sparse and parts * tokens.itemsize <= 8:
            return f"every {parts}th token would be 0"
    return ""
