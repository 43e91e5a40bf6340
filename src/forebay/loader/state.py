"""A loader's saved state: where it is, and what must be the same for that to mean anything."""

import copy
from collections.abc import Mapping
from typing import Any

from forebay.errors import DataError

FORMAT = "forebay-loader-state"
VERSION = 3
_ADDED = {2: ("repeats", 1), 3: ("mix", None)}
"""What each version adds, and its default. A state is written in the oldest that can hold it."""

_LAST_EPOCH = 2**40


def make_state(sequence: dict[str, Any], epoch: int, position: int) -> dict[str, Any]:
    state = {"format": FORMAT, "version": VERSION, **sequence, "epoch": epoch, "position": position}
    for name, default in reversed(_ADDED.values()):
        if state.get(name, default) != default:
            break
        state.pop(name, None)
        state["version"] -= 1
    return copy.deepcopy(state)


def read_state(state: Any, sequence: dict[str, Any]) -> tuple[int, int]:
    """The epoch and position in a state, which must be one of the same sequence of samples."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        raise DataError("This is not a loader's state. Pass what Loader.state_dict() returned.")
    version = state.get("version")
    if version not in (1, *_ADDED) or state.get("order_version") != sequence["order_version"]:
        raise DataError(
            f"This loader state has format version {version!r} and order version "
            f"{state.get('order_version')!r}, which this forebay does not know.\nUpgrade forebay."
        )
    if any(state.get(name) != sequence[name] for name in ("data", "samples")):
        raise DataError(
            f"This loader state is from other data ({state.get('samples')!r} samples, fingerprint "
            f"{state.get('data')!r}) than this loader's ({sequence['samples']} samples, "
            f"{sequence['data']!r}).\nOpen the data that it was saved with, or call set_epoch "
            "to start an epoch afresh."
        )
    state = dict(added for since, added in _ADDED.items() if since > version) | dict(state)
    differences = [
        f"{name} was {state.get(name)!r} and is {value!r}"
        for name, value in (dict(_ADDED.values()) | sequence).items()
        if state.get(name) != value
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
    return epoch, position
