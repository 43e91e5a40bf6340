"""What `on_error` and `max_errors` mean, for the packer and the loader alike."""

from forebay._system.options import check_int, choice
from forebay._system.terminal import count
from forebay.errors import DataError, UsageError

_ALWAYS_ALLOWED = 20


def bad_sample(location: str, problem: object, remedy: str) -> DataError:
    return DataError(f'{location} {problem}.\n{remedy}, or pass on_error="skip" to leave it out.')


def reason(error: BaseException) -> str:
    """One line on why a sample was left out."""
    first_line = str(error).partition("\n")[0]
    return first_line if isinstance(error, DataError) else f"{type(error).__name__}: {first_line}"


class SkipPolicy:
    """Whether bad samples are skipped, and how many may be before that is an error."""

    def __init__(self, on_error: str, max_errors: int | None, samples: int) -> None:
        self.skips = choice("on_error", on_error, ["raise", "skip"]) == "skip"
        if max_errors is None:
            max_errors = max(_ALWAYS_ALLOWED, samples // 100)
        elif not self.skips:
            raise UsageError('max_errors goes with on_error="skip".')
        self._most = min(check_int("max_errors", max_errors, 0), samples - 1)
        self._samples = samples

    def check(self, skipped: int, latest: str) -> None:
        if skipped == self._samples:
            raise DataError(f"Every sample is bad. The last: {latest}")
        if skipped > self._most:
            raise DataError(
                f"{count(skipped, 'bad sample')} of {self._samples:,}, and at most {self._most:,} "
                f"may be skipped. The latest: {latest}\nFix the data, or raise max_errors."
            )
