"""What steps draw for many samples, without any pixels, to hold against another library's draws."""

from unittest import mock

import numpy as np
from scipy import stats

from forebay._keyed import derive
from forebay.media.taps import FILTERS
from forebay.transforms._entries import flatten
from forebay.transforms._functions import Function
from forebay.transforms._fused import Fused

UNLIKELY = 1e-4
"""Both sides are seeded, so a test with this p-value either always passes or never does."""


def drawn(transform, size, count):
    entries = flatten(transform)
    assert not any(isinstance(entry.step, Function) for entry in entries)
    return Fused(entries).draw(np.tile(size, (count, 1)), derive(7, np.arange(count)), ())


def operations(module, transform, size, count):
    """For each sample, a list of (operation, amount, interpolation)."""
    found = [[] for _ in range(count)]

    def record(draw, step, name, amounts, interpolations, fill):
        for sample, amount, kind in zip(draw._samples, amounts, interpolations, strict=True):
            found[sample].append((name, amount, FILTERS[kind]))

    with mock.patch.object(module, "operate", record):
        drawn(transform, size, count)
    return found


def assert_same_rates(ours, theirs):
    """Of two lists of labels. Those that are rare are counted as one."""
    labels, indices = np.unique([str(each) for each in (*ours, *theirs)], return_inverse=True)
    table = np.array(
        [np.bincount(i, minlength=len(labels)) for i in np.split(indices, [len(ours)])]
    )
    assert table[:, table.sum(axis=0) >= 25].all()
    rare = table.sum(axis=0) < 10
    table = np.column_stack([table[:, ~rare], table[:, rare].sum(axis=1) + 1])
    assert stats.chi2_contingency(table).pvalue > UNLIKELY


def assert_same_spread(ours, theirs):
    ours, theirs = np.round(ours, 4), np.round(theirs, 4)
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > UNLIKELY
