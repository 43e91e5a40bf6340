"""`fb.tokens`: windows of text that is already tokenized, from its files as they are."""

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from forebay._system.options import check_int
from forebay._system.remote import REQUESTS_AT_ONCE, Url, locate
from forebay._system.terminal import count, some, warn
from forebay.data.dataset import Dataset
from forebay.data.files.archive_paths import InArchive
from forebay.data.files.patterns import files_named, listed
from forebay.data.format.megatron import token_paths
from forebay.data.format.token_file import DType, TokenFile, examine
from forebay.data.stores.tokens import Tokens
from forebay.errors import DataError, UsageError

_LONGEST = 1 << 27
# Every file has a remainder that is too short for a window. Whole files may add only a little.
_MOST_SHARE_IN_SHORT_FILES = 0.01


def tokens(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    length: int,
    dtype: Any = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Open token files, without packing them, as a dataset of windows for a language model.

        data = fb.tokens("train-*.bin", dtype="uint16", length=1024)
        x, y = data[7]    # 1,024 int64 each, and y is one token ahead of x

    Window i of a file starts at token i × length. No window spans two files.

    Args:
        path: A path or URL, or a list of them. Wildcards and braces such as {000..146} are
            expanded, and a wildcard's matches are sorted.
        length: The number of tokens in a window.
        dtype: The integer type of a file without a header. It is not needed for `.npy` files, llm.c
            files, or a `.bin` file with Megatron's `.idx` beside it.
        storage_options: Options for fsspec, such as `{"endpoint_url": ...}`.
    """
    length, given = check_int("length", length, 1, _LONGEST), _integer_dtype(dtype)
    names = _names(path)
    paths = [file.absolute() for name in names for file in files_named(name, storage_options)]
    paths = token_paths(paths)
    if member := next((file for file in paths if isinstance(file, InArchive)), None):
        raise DataError(f"{member} is in an archive, and tokens are read in place.\nExtract it.")
    is_remote = any(isinstance(file, Url) for file in paths)
    if storage_options and not is_remote:
        raise UsageError("storage_options go with a URL.")
    with ThreadPoolExecutor(REQUESTS_AT_ONCE if is_remote else 1) as pool:
        files = _usable(list(pool.map(functools.partial(examine, given=given), paths)), length)
    named = locate(listed(names[0])[0], storage_options).absolute()
    return Dataset(Tokens(named, files, length))


def _integer_dtype(dtype: Any) -> DType | None:
    if dtype is None:
        return None
    is_torchs = type(dtype).__module__ == "torch"
    try:
        parsed = np.dtype(str(dtype).removeprefix("torch.") if is_torchs else dtype)
    except (TypeError, ValueError, SyntaxError):
        parsed = None
    if parsed is None or parsed.kind not in "iu":
        raise UsageError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.')
    return parsed


def _names(path: Any) -> list[str]:
    names = path if isinstance(path, list | tuple) else [path]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UsageError(
            f"fb.tokens takes a path or a list of paths, not {type(path).__name__} {path!r:.60}.\n"
            "Tokens that are in memory can be saved with numpy.save."
        )
    return list(map(os.fspath, names))


def _usable(files: list[TokenFile], length: int) -> list[TokenFile]:
    first = files[0]
    if odd := next((file for file in files if file.dtype != first.dtype), None):
        raise DataError(
            f"{first.path} holds {first.dtype} tokens, and {odd.path} holds {odd.dtype}.\n"
            "Open each kind by itself, and join them with fb.concat."
        )
    longest = max(files, key=lambda file: file.tokens)
    if longest.tokens <= length:
        raise DataError(
            f"A window of length={length} takes {length + 1:,} tokens, and {longest.path}"
            f"{', the longest file,' if len(files) > 1 else ''} has {longest.tokens:,}.\n"
            "Use a smaller length, or longer files."
        )
    short = [file.path for file in files if file.tokens <= length]
    unused = sum(file.tokens for file in files if file.tokens <= length)
    total = sum(file.tokens for file in files)
    if len(short) > 1 and unused > _MOST_SHARE_IN_SHORT_FILES * total:
        raise DataError(
            f"{unused:,} of the {total:,} tokens would never be read, because they are in files "
            f"with fewer than the {length + 1:,} that a window takes: {some(short)}.\n"
            "Join the files into longer ones, use a smaller length=, or leave those files out."
        )
    if short:
        warn(
            f"Leaving out {count(len(short), 'file')} with fewer than the {length + 1:,} tokens "
            f"that a window takes: {some(short)}."
        )
    return [file for file in files if file.tokens > length]
