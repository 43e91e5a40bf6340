import io

from forebay._system.remote import Location
from forebay._system.sizes import format_size
from forebay.errors import DataError


def read_whole(path: Location, most_bytes: int) -> str:
    """Read a small UTF-8 file that a person wrote or saved."""
    try:
        if path.stat().st_size > most_bytes:
            raise DataError(f"{path} is larger than the limit of {format_size(most_bytes)}.")
        with io.TextIOWrapper(path.open("rb"), "utf-8-sig") as file:
            return file.read()
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text.\nSave it as UTF-8.") from None
