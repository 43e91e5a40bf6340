"""Tokenized samples, padded to one width or packed into rows.

One kernel call copies a chunk's ids, labels and masks. Only further fields take Python for each
sample: those with a value for each token are padded with zeros, and the others are stacked.
"""

import contextlib
import functools
from typing import Any, cast

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.stored import StoredCodec
from forebay.data.codecs.tokens import INPUT_IDS, LABELS
from forebay.data.spec import Field, Role
from forebay.data.stores.protocol import Extents, Store
from forebay.data.stores.token_fields import TokenFields, not_tokens
from forebay.errors import UsageError
from forebay.loader.collate import collate
from forebay.loader.forms import ComingBatch, FixedShape
from forebay.loader.memory import Allocate
from forebay.loader.producers import token_form
from forebay.loader.producers.protocol import BatchChunk, Records
from forebay.loader.producers.token_form import COUNT, FIRST, START, STOP, TokenForm, fill_slots
from forebay.loader.sampling.batch_rule import BatchRule, StepLayouts
from forebay.loader.sampling.grouped_batches import GroupedBatches
from forebay.loader.sizing import Needs
from forebay.media.images import BadMediaError
from forebay.transforms._plan import Plan

_MASK, _POSITIONS = "attention_mask", "position_ids"
_CLASS_NAMES = ("label", LABELS)
_TOKEN = FixedShape((), np.int64)
_PROBED_SAMPLES = 16
# Its place in the record, and the lists of reads that lead to it.
_PREPARED_BYTES = 256


class TokenProducer:
    """Produces dicts of `input_ids`, `labels`, and `attention_mask` or `position_ids`.

    Its `shapes` are those of one token. If the rule groups no samples, each batch is padded to its
    longest sample.
    """

    draws_from_records = False
    runs_user_code = False
    chunk_samples = 4096

    def __init__(self, store: Store, plan: Plan, rule: BatchRule) -> None:
        self.store, self.plan, self._rule = store, plan, rule
        self.describe_sample, self.bad = store.describe_sample, store.bad
        self._tokens, self._packs = TokenFields(store), bool(rule.pack_to)
        marks = _POSITIONS if self._packs else _MASK
        self._fields = dict.fromkeys((INPUT_IDS, LABELS, marks), _TOKEN)
        self._by_token: list[StoredCodec] = []
        self._by_sample: dict[str, StoredCodec] = {}
        for field in self._tokens.others:
            self._add_field(field, store.codecs[store.spec.fields.index(field)])
        self.shapes = tuple(self._fields.values())
        longest = max(store.longest_record, 1)
        self.needs = Needs(read=longest, draws=_PREPARED_BYTES, most_prepared=self.chunk_samples)
        if self._by_sample:
            self.chunk_samples = 32

    def _add_field(self, field: Field, codec: StoredCodec) -> None:
        name, subject = field.name, f"The samples {self.store.origin} have the field {field.name}"
        if field.role is not Role.PLAIN:
            raise UsageError(
                f"{subject}, and batches of tokens cannot hold images or their annotations.\n"
                "Pass a batch size and collate= in place of max_tokens= or pack_to=."
            )
        token = None if field.is_label else self._shape_of_token(codec)
        if self._packs and (token is None or name == _POSITIONS):
            why = "pack_to= numbers the positions itself" if token else "a row has several samples"
            raise UsageError(
                f"{subject}, which packed rows cannot hold, because {why}.\n"
                "Use max_tokens= in place of pack_to=, or pack the samples without that field."
            )
        if token:
            self._fields[name] = token
            self._by_token.append(codec)
        elif name in _CLASS_NAMES and LABELS not in self._tokens.names:
            # A classifier takes its target as `labels`, where the ids would be the wrong one.
            self._by_sample[LABELS if LABELS not in self._by_sample else name] = codec
        else:
            self._by_sample[name] = codec

    def _shape_of_token(self, codec: StoredCodec) -> FixedShape | None:
        """The shape of one token's value, if some samples show that the field has one for each."""
        store, arrays = self.store, []
        indices = np.arange(0, len(store), len(store) // _PROBED_SAMPLES + 1)
        for index, length in zip(indices.tolist(), self._tokens.lengths(indices), strict=True):
            with contextlib.suppress(BadMediaError):  # The sample is reported when it is loaded.
                value = codec.value(index, store.read(index))
                if not isinstance(value, np.ndarray) or value.shape[:1] != (length,):
                    return None
                arrays.append(value)
        if not arrays:
            return None
        dtype = np.result_type(*arrays)
        return FixedShape(arrays[0].shape[1:], np.int64 if dtype.kind in "iu" else dtype.type)

    @functools.cached_property
    def longest(self) -> int:
        return max(int(self._tokens.lengths().max()), 1)

    @property
    def has_only_tokens(self) -> bool:
        """Whether all of a batch lies in the arrays, so that its size is known in advance."""
        return not self._by_sample

    def form(self, batch: ComingBatch) -> TokenForm:
        if batch.steps is not None and self._rule.token_limit:
            layouts = cast(GroupedBatches, batch.steps).layouts(batch.numbers, batch.placed)
        else:
            counts = self._tokens.lengths(batch.look_up()).astype(np.int64)
            counts = counts if batch.steps is not None else np.minimum(counts, 1)
            shapes = np.array([[len(counts), max(counts.max(), 1)]])
            rows, zeros = np.arange(len(counts)), np.zeros_like(counts)
            layouts = StepLayouts(shapes, np.array([0, len(rows)]), rows, zeros, zeros, counts)
        return TokenForm(layouts, self._fields, packs=self._packs, replaced=self._by_sample)

    def extents(self, indices: Array, keys: Array) -> Extents:
        return self.store.extents(indices)

    def prepare(self, indices: Array, keys: Array, records: list[Records]) -> Array:
        return self._tokens.places(indices)

    def fill(self, chunk: BatchChunk) -> None:
        records, count = cast(Records, chunk.records), len(chunk)
        chunk.check_records(self.store)
        if chunk.stopped.is_set():  # Then damaged records may have gone unnoticed.
            return
        chunk.worker.begin("decode", chunk.indices[0])
        slots = cast(TokenForm, chunk.form).slots[chunk.in_batch : chunk.in_batch + count]
        places = chunk.prepared[chunk.first : chunk.first + count]
        if self._by_token or self._by_sample:
            load = functools.partial(self._load_other_fields, chunk, slots, places[:, 0])
            chunk.for_rows(range(count), "decode", load)
        outcomes = np.full(count, token_form.COPIED, np.uint8)
        outcomes[list(chunk.failures)] = token_form.FAILED
        ids, labels, marks, *others = chunk.arrays
        settings = self._tokens.pad_id or 0, self._packs
        fill_slots(
            records.memory, records.starts, places, slots, *settings, ids, labels, marks, outcomes
        )
        for row in np.flatnonzero(outcomes > token_form.FAILED).tolist():
            chunk.samples.pop(row, None)
            is_malformed = outcomes[row] == token_form.NOT_TOKENS
            chunk.fail(row, not_tokens() if is_malformed else _not_padded_on_right())
        for array in others:
            for start, stop, kept in slots[:, [START, STOP, COUNT]].tolist():
                array[start + kept : stop] = 0

    def _load_other_fields(self, chunk: BatchChunk, slots: Array, lengths: Array, row: int) -> None:
        index, record = int(chunk.indices[row]), cast(Records, chunk.records)[row]
        start, first, count = slots[row, [START, FIRST, COUNT]].tolist()
        for codec, array in zip(self._by_token, chunk.arrays[3:], strict=True):
            value = np.asarray(codec.value(index, record))
            fits = np.can_cast(value.dtype, array.dtype, "same_kind") or not value.size
            if value.shape != (lengths[row], *array.shape[1:]) or not fits:
                raise BadMediaError(
                    f"has {lengths[row]:,} tokens, and its {codec.field.name} of {value.dtype} and "
                    f"of shape {value.shape} does not have a value for each, as in other samples"
                )
            array[start : start + count] = value[first : first + count]
        if self._by_sample:
            chunk.keep(row, {name: c.value(index, record) for name, c in self._by_sample.items()})

    def batch(self, arrays: list[Array], samples: list[Any], allocate: Allocate) -> Any:
        by_token = dict(zip(self._fields, arrays, strict=True))
        return by_token | collate(samples, allocate, copies=False) if samples else by_token

    def speeds(self) -> list[tuple[str, bool, str]]:
        return [
            (field.name, True, "copied many batches at a time")
            if field.name in self._tokens.names
            else (field.name, False, "read in Python; pack without it if nothing needs it")
            for field in self.store.spec.fields
        ]


def _not_padded_on_right() -> BadMediaError:
    return BadMediaError(
        "was padded on the left before it was packed: its attention_mask has a 0 before its "
        "tokens. The loader adds the padding, so pack samples without any"
    )
