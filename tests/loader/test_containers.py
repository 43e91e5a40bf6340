"""Batches and samples in containers other than dicts, tuples and lists."""

from collections import OrderedDict, UserDict, deque, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

import forebay as fb
from forebay.errors import BudgetError


class ReadOnly(Mapping):
    def __init__(self, **fields):
        self._fields = fields

    def __getitem__(self, name):
        return self._fields[name]

    def __iter__(self):
        return iter(self._fields)

    def __len__(self):
        return len(self._fields)


@dataclass(frozen=True, slots=True)
class Frozen:
    ids: object


MAPPINGS = UserDict, OrderedDict, ReadOnly, lambda ids: MappingProxyType({"ids": ids})
OTHERS = Frozen, SimpleNamespace, namedtuple("Named", "ids")
KINDS = [
    *((kind, lambda batch: batch["ids"]) for kind in MAPPINGS),
    *((kind, lambda batch: batch.ids) for kind in OTHERS),
    (lambda ids: [deque([UserDict(a=Frozen(ids))])], lambda batch: batch[0][0]["a"].ids),
]


@pytest.mark.parametrize(("kind", "ids_of"), KINDS)
def test_a_container_keeps_its_type_goes_to_the_device_and_counts_in_the_budget(kind, ids_of):
    def load(width, data=range(4), **options):
        def collate(samples):
            return kind(ids=np.zeros((len(samples), width), np.int64))

        return list(fb.Loader(data, 4, collate=collate, **options))[-1]

    batch = load(3, device="meta")
    assert type(batch) is type(kind(ids=None))
    assert (ids_of(batch).device.type, ids_of(batch).shape) == ("meta", (4, 3))
    assert ids_of(load(3, [0], rank=1, world_size=2)).shape == (0, 3)
    with pytest.raises(BudgetError, match="batches"):
        load(10**6, memory="5MB")


@pytest.mark.parametrize("kind", [kind for kind, _ in KINDS])
def test_samples_in_a_container_count_in_the_budget(kind):
    samples = [kind(ids=np.zeros(10**6))] * 4
    with pytest.raises(BudgetError, match="batches"):
        list(fb.Loader(samples, 4, collate=len, memory="5MB"))


def test_moving_a_batch_leaves_the_datasets_own_containers_alone():
    samples = [UserDict(ids=torch.ones(2))]
    (batch,) = fb.Loader(samples, collate=lambda samples: samples[0], device="meta")
    assert (batch["ids"].device.type, samples[0]["ids"].device.type) == ("meta", "cpu")


def test_a_packed_sequence_moves_itself_and_keeps_its_sizes_on_the_cpu():
    samples = [torch.ones(3), torch.ones(2)]
    (batch,) = fb.Loader(samples, 2, collate=torch.nn.utils.rnn.pack_sequence, device="meta")
    assert (batch.data.device.type, batch.batch_sizes.tolist()) == ("meta", [2, 2, 1])
