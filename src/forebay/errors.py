"""The errors that forebay raises, and its one kind of warning."""

from forebay._credentials import redacted

__all__ = [
    "BudgetError",
    "DataError",
    "ForebayError",
    "ForebayWarning",
    "StallError",
    "StorageError",
    "UsageError",
]


class ForebayError(Exception):
    """The base of every error that forebay raises on purpose.

    The message never holds the password or signature of a URL.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(ForebayError, ValueError):
    """An argument is wrong, or several do not go together."""


class BudgetError(UsageError):
    """The memory budget cannot hold the job. The message names the least that would."""


class DataError(ForebayError):
    """A source file, a pack or a saved state is missing, damaged or past a limit."""


class StorageError(ForebayError, OSError):
    """A write failed, for instance on a full disk. What was committed before it is intact."""


class StallError(ForebayError, TimeoutError):
    """One sample stayed in one stage of a loader for longer than its `timeout`."""


class ForebayWarning(UserWarning):
    """Something was left out or given up, and the work goes on."""
