from forebay._system.arrays import Bytes
from forebay.data import strings
from forebay.data.codecs.stored import MemberCodec


class TextCodec(MemberCodec):
    """Text, as UTF-8."""

    name, suffix = "text", "txt"

    @classmethod
    def encode(cls, value: str) -> bytes:
        return strings.encode(value)

    def value(self, index: int, record: Bytes) -> str:
        return self.member(index, record).tobytes().decode(errors="surrogateescape")


class BytesCodec(MemberCodec):
    """Bytes, unchanged."""

    name, suffix = "bytes", "bin"

    @classmethod
    def encode(cls, value: bytes) -> bytes:
        return value

    def value(self, index: int, record: Bytes) -> bytes:
        return self.member(index, record).tobytes()
