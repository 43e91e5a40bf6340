"""What a pooled tensor answers when it is asked for its address or its storage.

safetensors, transformers and PEFT compare these to find tied and overlapping weights. They get
values that compare as real addresses would. Any other use raises, since no bytes are there.
"""

from dataclasses import dataclass, replace
from typing import Any, NoReturn

from forebay.errors import UsageError
from forebay.memory.weights.storage import Claim


def has_no_address(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "This tensor is in a pool, so it has no address.\nFor an ordinary copy, call its cpu()."
    )


@dataclass(frozen=True, order=True)
class Address:
    """A number of bytes into a storage, which is given by its `id`."""

    storage: int
    offset: int
    __index__ = __int__ = __mod__ = has_no_address

    def __add__(self, nbytes: int) -> "Address":
        return replace(self, offset=self.offset + nbytes)


@dataclass(frozen=True)
class StorageOutline:
    """The identity and size of a storage, in place of a `torch.UntypedStorage`."""

    claim: Claim

    def data_ptr(self) -> Address:
        return Address(id(self.claim.storage), 0)

    def nbytes(self) -> int:
        return self.claim.storage.nbytes

    size = nbytes

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python's own protocols ask whether these exist.
            raise AttributeError(name)
        has_no_address()
