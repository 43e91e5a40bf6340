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
    """The base class of forebay's errors. Messages never show a URL's password or signature."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(arg) if isinstance(arg, str) else arg for arg in args))


class UsageError(ForebayError, ValueError):
    """An argument is invalid, or several arguments conflict."""


class BudgetError(UsageError):
    """The memory budget is too small for the job. The message gives the minimum budget."""


class DataError(ForebayError):
    """A source file, a pack or a saved state is missing, is damaged or exceeds a limit."""


class StorageError(ForebayError, OSError):
    """A write failed, for example on a full disk. Data that was already committed is intact."""


class StallError(ForebayError, TimeoutError):
    """A sample spent longer than the loader's `timeout` in one stage."""


class ForebayWarning(UserWarning):
    """Work continues, but forebay skipped something or fell back to another method."""
