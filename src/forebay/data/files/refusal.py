"""The one wording for every source that cannot be read in place."""

from forebay.errors import UsageError


class NotInPlaceError(UsageError):
    """`copy=False` was given for a source that must be copied."""


def not_in_place(reason: str, remedy: str = "") -> NotInPlaceError:
    advice = f"Leave out copy=False, or {remedy}." if remedy else "Leave out copy=False."
    return NotInPlaceError(f"{reason}, so the samples cannot be read in place.\n{advice}")
