"""A loader's saved state: its position, and the settings that must match to resume from it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from forebay.errors import DataError
from forebay.loader.sampling.batch_rule import GROUPED_BY
from forebay.loader.sampling.grouping import VERSION as GROUPING_VERSION

FORMAT = "forebay-loader-state"
VERSION = 5
_UNGROUPED_VERSION = 4
"""Version 5 only adds `grouping`. A state without one stays readable by earlier releases."""
_DEFAULTS = {"repeats": 1, "mix": None}
"""The values of settings that states of earlier versions do not have."""

_LAST_EPOCH = 2**40


def make_state(
    sequence: dict[str, Any], epoch: int, position: int, split: Sequence[int] | None
) -> dict[str, Any]:
    """`split` is the ranks and the batch size that the epoch is laid out for, if that matters."""
    progress = {"epoch": epoch, "position": position, "split": split and list(split)}
    version = VERSION if "grouping" in sequence else _UNGROUPED_VERSION
    return copy.deepcopy({"format": FORMAT, "version": version, **sequence, **progress})


def _flattened(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries beside those of `grouping`, of which only the version stays under that name."""
    if not isinstance(grouping := entries.get("grouping"), Mapping):
        return dict(entries)
    settings = {name: value for name, value in grouping.items() if name != "version"}
    return {**settings, **entries, "grouping": grouping.get("version", "none")}


def read_state(state: Any, sequence: dict[str, Any]) -> tuple[int, int, tuple[int, int] | None]:
    """The epoch, position and split in a state, which must be of the same sequence of samples."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise DataError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    version, order_version = state.get("version"), state.get("order_version")
    if version not in range(1, VERSION + 1) or order_version != sequence["order_version"]:
        raise DataError(
            f"This loader state has format version {version!r} and order version "
            f"{order_version!r}, which this forebay does not know.\nUpgrade forebay."
        )
    if any(state.get(name) != sequence[name] for name in ("data", "samples")):
        raise DataError(
            f"This loader state is from other data ({state.get('samples')!r} samples, fingerprint "
            f"{state.get('data')!r}) than this loader's ({sequence['samples']} samples, "
            f"{sequence['data']!r}).\nOpen the data that it was saved with, or call set_epoch "
            "to start an epoch afresh, as you must if the pack has been updated since."
        )
    if isinstance(state.get("grouping"), Mapping) != (state["version"] > _UNGROUPED_VERSION):
        raise DataError(
            f"This loader state is damaged: version {version}, grouping {state.get('grouping')!r}."
        )
    state, sequence = _flattened({**_DEFAULTS, **state}), _flattened(sequence)
    if (saved := state.get("grouping")) not in (None, GROUPING_VERSION):
        raise DataError(
            f"This loader state has grouping version {saved!r}, which this forebay does not know."
            "\nUpgrade forebay."
        )
    differences = [
        f"{name} was {state.get(name)!r} and is {value!r}"
        for name, value in (dict.fromkeys(GROUPED_BY) | sequence).items()
        if state.get(name) != value and name != "grouping"
    ]
    if differences:
        raise DataError(
            f"This loader state is from another order: {'; '.join(differences)}.\n"
            "Make the loader with the settings that the state was saved with."
        )
    epoch, position = state.get("epoch"), state.get("position")
    if not (
        type(epoch) is int
        and type(position) is int
        and 0 <= epoch <= _LAST_EPOCH
        and 0 <= position <= sequence["epoch_size"]
    ):
        raise DataError(f"This loader state is damaged: epoch {epoch!r}, position {position!r}.")
    if sequence["shuffle"] != "rank_blocks":
        return epoch, position, None
    split = state.get("split")
    if not (
        isinstance(split, list | tuple)
        and len(split) == 2
        and all(type(n) is int and n > 0 for n in split)
        and split[0] * split[1] < 2**62
    ):
        raise DataError(f"This loader state is damaged: split {split!r}.")
    return epoch, position, (split[0], split[1])
