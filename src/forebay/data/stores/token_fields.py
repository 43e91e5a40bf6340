"""Find the tokens of a store's samples: how many each has, and where they lie in its record."""

from collections.abc import Callable

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.row import RowCodec
from forebay.data.codecs.tokens import COUNT, INPUT_IDS, TokenIdsCodec, TokenLabelsCodec
from forebay.data.spec import Field, Spec
from forebay.data.stores import token_places
from forebay.data.stores.concat import Concat
from forebay.data.stores.pack import Pack
from forebay.data.stores.protocol import Store
from forebay.data.stores.rows import RowPack
from forebay.data.stores.token_places import FIELDS, NPY_HEADER_BYTES, PLACE_WIDTH, kind_of
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

_PROBED_SAMPLES = 16
_SLICE = 1 << 18


def has_tokens(spec: Spec) -> bool:
    return any(field.name == INPUT_IDS for field in spec.fields)


def not_tokens() -> BadMediaError:
    """The problem of a sample for which `read_tokens` returns `False`."""
    return BadMediaError(
        "does not have input_ids, labels and masks that are integers of one axis and one length"
    )


class TokenFields:
    """The token fields of a store that `has_tokens`. `indices` are samples' numbers in it."""

    def __init__(self, store: Store) -> None:
        self._store, fields = store, store.spec.fields
        ids = next(field for field in fields if field.name == INPUT_IDS)
        self.pad_id = ids.pad_id if ids.vocabulary else None
        """The tokenizer's padding id, if the samples were packed with one."""
        self.names = tuple(f.name for f in fields if f.name in FIELDS and not f.is_label)
        """The fields that `read_tokens` reads."""
        self.others = tuple(field for field in fields if field.name not in self.names)
        for field in fields:
            if field.name in self.names and not _may_be_tokens(field):
                raise UsageError(
                    f"The field {field.name} of the samples {store.origin} is not a stored array "
                    "of integers with one axis.\nPack it with a number for each token."
                )
        holders = store.holders if isinstance(store, Concat) else [store]
        self._holders = list(map(_Holder, holders))

    def lengths(self, indices: Array | None = None) -> Array:
        """The number of tokens of these samples or of all, in some integer dtype. For a whole
        pack this may be the index's own read-only column."""
        if indices is None and not isinstance(self._store, Concat):
            return self._holders[0].lengths(slice(None))
        lengths = np.empty(len(self._store if indices is None else indices), np.uint32)
        for start in range(0, len(lengths), _SLICE):
            stop = min(start + _SLICE, len(lengths))
            some = np.arange(start, stop) if indices is None else indices[start:stop]
            self._collect(some, _Holder.lengths, lengths[start:stop])
        return lengths

    def places(self, indices: Array) -> Array:
        """For each sample, the row that `read_tokens` takes."""
        places = np.empty((len(indices), PLACE_WIDTH), np.int64)
        self._collect(indices, _Holder.places, places)
        return places

    def _collect(
        self, indices: Array, ask: Callable[["_Holder", Array], Array], out: Array
    ) -> None:
        if not isinstance(self._store, Concat):
            out[:] = ask(self._holders[0], indices)
            return
        for number, _, slots, local in self._store._in_holders(indices):
            out[slots] = ask(self._holders[number], local)


def _may_be_tokens(field: Field) -> bool:
    if field.codec == RowCodec.name:
        return len(field.shape) == 1 and np.dtype(field.dtype).kind in "iub"
    return field.codec in (ArrayCodec.name, TokenIdsCodec.name, TokenLabelsCodec.name)


class _Holder:
    """The token fields of one pack."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store, Pack | RowPack)
        self._store, self._columns = store, store.index.columns
        self._fields = {field.name: field for field in store.spec.fields if not field.is_label}
        self._ids = self._fields[INPUT_IDS]
        self._item_bytes = 0
        if self._ids.codec != ArrayCodec.name:
            return
        sizes = self._columns[self._ids.column("size")]
        if COUNT not in self._columns:
            self._item_bytes = self._probe(np.flatnonzero(sizes > NPY_HEADER_BYTES))
        elif (is_odd := (self._columns[COUNT] == 0) & (sizes > NPY_HEADER_BYTES)).any():
            self._probe(np.array([is_odd.argmax()]))

    def _probe(self, filled: Array) -> int:
        """The bytes of a token in an older pack, whose index has only the sizes of its arrays.

        A few samples are read here, and `read_tokens` checks each of the others.
        """
        store, widths = self._store, set[int]()
        codec = store.codecs[store.spec.fields.index(self._ids)]
        for index in filled[:: len(filled) // _PROBED_SAMPLES + 1].tolist():
            try:
                ids = codec.value(index, store.read(index))
            except BadMediaError:  # The loader reports a damaged sample, or skips it.
                continue
            if ids.ndim != 1 or ids.dtype.kind not in "iu":
                raise DataError(
                    f"{store.describe_sample(index)} has input_ids of {ids.dtype} and of shape "
                    f"{ids.shape}.\nPack them as integers with one axis."
                )
            widths.add(ids.itemsize)
        if len(widths) > 1 or (len(filled) and not widths):
            raise DataError(
                f"The index of {store.path} does not have the lengths of input_ids, and its "
                "samples do not show one dtype.\nPack it again: fb.pack(fb.open(path), dest)."
            )
        return max(widths, default=1)

    def lengths(self, indices: Array | slice) -> Array:
        if self._ids.codec == RowCodec.name:
            return np.broadcast_to(np.uint32(self._ids.shape[0]), len(self._store))[indices]
        if not self._item_bytes:
            return self._columns[COUNT][indices]
        sizes = np.maximum(self._columns[self._ids.column("size")][indices], NPY_HEADER_BYTES)
        return (sizes - NPY_HEADER_BYTES) // self._item_bytes  # type: ignore[no-any-return]

    def places(self, indices: Array) -> Array:
        places = np.zeros((len(indices), PLACE_WIDTH), np.int64)
        places[:, 0] = self.lengths(indices)
        for number, name in enumerate(FIELDS):
            if field := self._fields.get(name):
                for part, values in enumerate(self._place(field, indices, places[:, 0])):
                    places[:, 1 + 3 * number + part] = values
        return places

    def _place(self, field: Field, indices: Array, tokens: Array) -> tuple[Array | int, ...]:
        if field.codec == ArrayCodec.name:
            start, size = (self._columns[field.column(part)] for part in ("start", "size"))
            return start[indices], size[indices], token_places.NPY
        if isinstance(self._store, RowPack):
            offset = self._store.layout.starts[self._store.spec.fields.index(field)]
            return offset, field.nbytes, kind_of(np.dtype(field.dtype))
        if field.codec == TokenLabelsCodec.name:
            return tokens * field.nbytes, (tokens + 7) // 8, token_places.BITS
        return 0, tokens * field.nbytes, field.nbytes
