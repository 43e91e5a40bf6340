"""A source of text that is tokenized as its shards are written.

Listing only reads, checks and hashes the rows, which then wait in a spool. So a run that resumes,
or finds its pack finished, tokenizes nothing that is committed already.
"""

import array
import bisect
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from forebay._credentials import redacted
from forebay._system.arrays import Array
from forebay._system.terminal import Progress
from forebay.data.codecs.record import Record
from forebay.data.codecs.tokens import INPUT_IDS, TokenIdsCodec
from forebay.data.labels import UNLABELLED
from forebay.data.skip_policy import bad_sample
from forebay.data.sources.listing import Listing, Source
from forebay.data.sources.options import Options
from forebay.data.sources.sequence.iterable import ReadOnce
from forebay.data.sources.sequence.source import Sequence
from forebay.data.sources.spooled_samples import Samples
from forebay.data.sources.text.encoder import Encoder
from forebay.data.sources.text.examples import COLUMNS, check_fields, example_of
from forebay.data.sources.text.rows import Row, RowFile, read_rows
from forebay.data.strings import Strings
from forebay.data.suffixes import JSON_LINES
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

# The records are no larger than the text, but a tokenizer needs much memory while it works, and
# this makes the packer's batches smaller.
_GROWTH = 8


class _Tokenized:
    """Builds records from the examples that a subclass holds as JSON."""

    kind = "text"
    listing: Listing

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.spec = encoder, encoder.spec

    def describe_sample(self, index: int) -> str:
        raise NotImplementedError

    def _take(self, index: int) -> bytes | BadMediaError:
        raise NotImplementedError

    def build_batch(self, indices: list[int], records: list[Record]) -> list[BadMediaError | None]:
        taken = list(map(self._take, indices))
        encoded = iter(self._encoder.encode([json.loads(t) for t in taken if isinstance(t, bytes)]))
        problems: list[BadMediaError | None] = []
        for stored, record in zip(taken, records, strict=True):
            tokens = next(encoded) if isinstance(stored, bytes) else stored
            problems.append(tokens if isinstance(tokens, BadMediaError) else None)
            if not isinstance(tokens, BadMediaError):
                TokenIdsCodec.add(record, self.spec.fields[0], *tokens)
        return problems

    def build(self, index: int, record: Record) -> None:
        if problem := self.build_batch([index], [record])[0]:
            raise problem

    def only(self, samples: Array) -> Source:
        return _SendableSubset(self, samples)


class _SendableSubset(_Tokenized):
    def __init__(self, source: _Tokenized, samples: Array) -> None:
        super().__init__(source._encoder)
        self.listing = source.listing.only(samples)
        self._places = list(map(source.describe_sample, samples.tolist()))
        self._examples = list(map(source._take, samples.tolist()))

    def describe_sample(self, index: int) -> str:
        return self._places[index]

    def _take(self, index: int) -> bytes | BadMediaError:
        return self._examples[index]


class TextSource(_Tokenized):
    """A sample for each row of text. Its key is its number among the rows."""

    def __init__(self, source: Any, options: Options, storage: Any) -> None:
        options.allow("Text with a tokenizer", "tokenizer", "fields", "split")
        check_fields(options.fields)
        super().__init__(Encoder(options.tokenizer))
        self._kept, self._options = Samples(options), options
        self._firsts: list[int] = []
        self._places: list[str] = []
        self._numbers = array.array("q")
        wanted = list(options.fields.values()) if options.fields else COLUMNS
        facts, seed = array.array("q"), int(self._encoder.fingerprint, 16)
        with Progress("Reading", None, "samples") as progress:
            for example in self._examples(read_rows(source, wanted, options.split, storage)):
                data = example if isinstance(example, bytes) else b""
                facts.extend((len(data), xxhash.xxh3_64_intdigest(data, seed) >> 1))
                self._kept.append(example)
                progress.advance()
        sizes, stamps = np.frombuffer(facts, np.int64).reshape(-1, 2).T
        if not len(sizes):
            raise DataError("The source has no rows to tokenize.")
        if not sizes.any():
            first = f"{self.describe_sample(0)} {self._take(0)!s}"
            raise DataError(f"No sample can be packed. {first}.")
        keys = Strings.of(map(str, range(len(sizes))))
        labels = np.broadcast_to(np.int64(UNLABELLED), len(sizes))
        self.listing = Listing(keys, sizes, stamps, labels, [], _GROWTH, is_positional=True)
        self.at_hand = self._kept.at_hand

    def _examples(self, files: Iterator[RowFile]) -> Iterator[bytes | BadMediaError]:
        for file in files:
            self._firsts.append(len(self._numbers))
            self._places.append(file.place)
            for number, row in file.rows:
                self._numbers.append(number)
                try:
                    yield self._checked(row, file.place % number)
                except BadMediaError as problem:
                    if not self._options.skips:
                        raise bad_sample(file.place % number, problem, "Fix the source") from None
                    yield problem

    def _checked(self, row: Row, place: str) -> bytes:
        if isinstance(row, BadMediaError):
            raise row
        self._encoder.check(example := example_of(row, self._options.fields, place))
        try:
            return json.dumps(example, ensure_ascii=False, default=_as_json).encode()
        except UnicodeEncodeError:
            raise BadMediaError("has half of a character, which is no Unicode text") from None
        except (TypeError, ValueError, RecursionError) as error:
            raise BadMediaError(f"holds something that JSON cannot: {error}") from None

    def describe_sample(self, index: int) -> str:
        return self._places[bisect.bisect_right(self._firsts, index) - 1] % self._numbers[index]

    def _take(self, index: int) -> bytes | BadMediaError:
        return self._kept.take(index)  # type: ignore[no-any-return]


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def is_frame_of_tokens(source: Any) -> bool:
    return hasattr(source, "itertuples") and INPUT_IDS in getattr(source, "columns", ())


def from_text(source: Any, options: Options, storage: Any) -> Source | None:
    """Recognise anything that comes with a tokenizer, and lines or frames with `input_ids`."""
    if options.tokenizer is not None:
        return TextSource(source, options, storage)
    if options.root is not None or (options.fields and INPUT_IDS not in options.fields):
        return None
    if not (is_frame_of_tokens(source) or _is_json_lines(source)):
        return None
    rows = _tokenized_rows(read_rows(source, None, options.split, storage), options.fields)
    plain = dataclasses.replace(options, split=None, fields=None)
    return Sequence(ReadOnce(rows, plain), plain)


def _is_json_lines(source: Any) -> bool:
    first = source[0] if isinstance(source, list) and source else source
    if not isinstance(first, str | os.PathLike):
        return False
    return bool(JSON_LINES.fullmatch(redacted(os.fspath(first)))) and not os.path.isdir(first)


def _tokenized_rows(files: Iterator[RowFile], fields: dict[str, str] | None) -> Iterator[Row]:
    is_first = True
    for file in files:
        for number, row in file.rows:
            if isinstance(row, BadMediaError):
                yield row
                continue
            if is_first and (fields or {}).get(INPUT_IDS, INPUT_IDS) not in row:
                raise UsageError(
                    f"{file.place % number} has no input_ids.\nFor text or chats, pass tokenizer=. "
                    "For a table of paths, pass root= or fields=."
                )
            is_first = False
            yield {name: row.get(column) for name, column in fields.items()} if fields else row
