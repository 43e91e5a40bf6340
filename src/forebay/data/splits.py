"""Which samples `Dataset.split` holds out, so that none of them is also trained on."""

import numpy as np

from forebay._keyed import derive, permute
from forebay._system.arrays import Array
from forebay._system.options import check_int, real
from forebay._system.terminal import count
from forebay.data.stores.concat import Part
from forebay.errors import UsageError

# A stretch cuts two documents, so it is far longer than most. Many stretches cover more topics.
_STRETCH_TOKENS, _MOST_STRETCHES = 1 << 20, 64


def held_out(part: Part, fraction: float, seed: int) -> Array:
    """Return a mask of the samples to hold out.

    Windows of tokens are held out in long stretches, and other samples by class. All the repeats
    of one sample, which a subset or a concatenation can have, go to the same side.
    """
    fraction, seed = real("fraction", fraction, 0, 1), check_int("seed", seed, 0, 2**64 - 1)
    mask, is_text = np.zeros(part.size, bool), np.zeros(part.size, bool)
    first_repeat = np.arange(part.size)
    for store, positions, rows in part.origins():
        _, first, repeats = np.unique(rows, return_index=True, return_inverse=True)
        first_repeat[positions] = positions[first][repeats]
        if store.window_tokens:
            is_text[positions] = True
            mask[positions[first]] = _in_stretches(len(first), store.window_tokens, fraction, seed)
    non_text = np.flatnonzero(~is_text & (first_repeat == np.arange(part.size)))
    if len(non_text):
        mask[non_text] = by_class(part.labels[non_text], fraction, seed)
    mask = mask[first_repeat]
    if mask.all() or not mask.any():
        raise UsageError(
            f"A share of {fraction} of {count(part.size, 'sample')} leaves one part empty."
        )
    return mask


def by_class(labels: Array, fraction: float, seed: int) -> Array:
    """Return a mask of `fraction` of the samples, with as nearly that share of each class."""
    size = len(labels)
    wanted, mask = round(fraction * size), np.zeros(size, bool)
    mixed = permute(derive(1, seed), np.arange(size), size)
    in_order = mixed[np.argsort(labels[mixed], kind="stable")]
    mask[in_order[((np.arange(wanted) + 0.5) * (size / max(wanted, 1))).astype(np.int64)]] = True
    return mask


def _in_stretches(windows: int, window_tokens: int, fraction: float, seed: int) -> Array:
    """Cut the windows into equal sections, and mark one stretch at a random position in each."""
    wanted, mask = round(fraction * windows), np.zeros(windows, bool)
    stretches = max(min(wanted * window_tokens // _STRETCH_TOKENS, _MOST_STRETCHES, wanted), 1)
    sections = np.arange(stretches + 1)
    taken, kept = sections * wanted // stretches, sections * (windows - wanted) // stretches
    for section, key in enumerate(derive(2, seed, sections[:-1]).tolist()):
        before = kept[section] + key % int(kept[section + 1] - kept[section] + 1)
        mask[before + taken[section] : before + taken[section + 1]] = True
    return mask
