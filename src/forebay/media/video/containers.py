"""Detect video files that are truncated or have a gap, from the structure of their container.

FFmpeg plays what there is of such a file and reports nothing. A header's count of frames is no
guide: edit lists and dropped frames make it differ in valid files. So each check here follows the
sizes that the container declares, reading only headers or the file's tail. A file that cannot be
followed counts as complete, and FFmpeg judges it.
"""

import os
from typing import IO, Literal

_TAIL = 1 << 17  # Holds the last page of Ogg, and the last pack of an MPEG program stream.
_BLANK = 256

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip", b"styp")
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_MATROSKA = b"\x1aE\xdf\xa3"
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11")
_ASF_DATA = bytes.fromhex("3626b2758e66cf11")
_MXF = bytes.fromhex("060e2b34")
_MXF_FOOTER = bytes.fromhex("060e2b34020501010d0102010104")
_PACK_START = b"\0\0\1\xba"
_TRANSPORT_PACKETS = ((188, 0), (192, 4), (204, 0))  # A packet's size, and where its sync byte is.


class ContainerCheck:
    """Checks the structure of a video file. The method for a format says if it is truncated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)

    def is_cut(self) -> bool:
        start = self._read(0, 1024)
        if start[4:8] in _FIRST_BOXES:
            return self._mp4()
        for packet, sync in _TRANSPORT_PACKETS:
            if start[sync::packet][:4] == b"GGGG":
                last = self._read(self._size - packet + sync, 1)
                return self._size % packet != 0 or last != b"G"
        checks = {
            b"RIFF": self._avi,
            _MATROSKA: self._matroska,
            b"FLV\1": self._flv,
            b"OggS": self._ogg,
            _ASF_HEADER[:4]: self._asf,
            _PACK_START: self._program_stream,
            _MXF: self._mxf,
        }
        return start[:4] in checks and checks[start[:4]]()

    def ends_blank(self) -> bool:
        """Whether the file ends in zeros, as a preallocated download or a padded file does."""
        return not any(self._read(max(self._size - _BLANK, 0), _BLANK))

    def hole(self) -> int | None:
        """Return the offset at which a damaged Matroska file's blocks stop filling their cluster.

        FFmpeg goes on from the next cluster, and the frames in between are missing.
        """
        if self._read(0, 4) != _MATROSKA:
            return None
        at, ends = 0, [self._size]
        while at < self._size:
            if at == ends[-1]:
                ends.pop()
                continue
            header = self._element(at)
            if not header or header[1] + (header[2] or 0) > ends[-1]:
                return at if len(ends) > 1 else None
            element, at, size = header
            if size is None and element != _SEGMENT:
                break
            if element in (_SEGMENT, _CLUSTER):
                ends += [at + size] if size else []
            else:
                at += size or 0
        return None

    def _element(self, at: int) -> tuple[int, int, int | None] | None:
        """Read a Matroska element's ID, the start of its content, and its size if that is known."""
        head = self._read(at, 12).ljust(12, b"\x80")
        id_bytes = 9 - head[0].bit_length()
        if id_bytes > 4 or not head[id_bytes]:
            return None
        size_bytes = 9 - head[id_bytes].bit_length()
        unknown = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(head[id_bytes : id_bytes + size_bytes]) & unknown
        element = int.from_bytes(head[:id_bytes])
        # A recorder leaves these two sizes unknown, and then their children are checked.
        is_open = size == unknown and element in (_SEGMENT, _CLUSTER)
        return element, at + id_bytes + size_bytes, None if is_open else size

    def _read(self, at: int, size: int) -> bytes:
        self._file.seek(min(at, self._size))
        return self._file.read(size)

    def _number(self, at: int, size: int, order: Literal["big", "little"] = "big") -> int:
        return int.from_bytes(self._read(at, size), order)

    def _tail(self) -> bytes:
        return self._read(max(self._size - _TAIL, 0), _TAIL)

    def _mp4(self) -> bool:
        at, kind, fragmented = 0, b"", False
        while at + 8 <= self._size:
            size, kind = self._number(at, 4), self._read(at + 4, 4)
            if size == 1:
                size = self._number(at + 8, 8)
            if size < 8:  # Zero means "to the end".
                return False
            at, fragmented = at + size, fragmented or kind == b"moof"
        if fragmented and kind == b"mdat":
            return at != self._size
        # Phones append data of their own, which is no box. A fragment's header needs its data.
        return kind == b"moof" or (at > self._size and kind in (b"mdat", b"moov"))

    def _avi(self) -> bool:
        at = 0
        while at + 12 <= self._size:
            head, size = self._read(at, 12), self._number(at + 4, 4, "little")
            holds_frames = head[:4] == b"LIST" and head[8:] == b"movi"
            # Writers get the outer size wrong, and one that cannot seek leaves the inner one open.
            if head[:4] == b"RIFF" or (holds_frames and size in (0, 0xFFFFFFFF)):
                at += 12
            elif at + 8 + size > self._size:
                return holds_frames or head[:2].isdigit()
            elif not any(head):
                break
            else:
                at += 8 + size + size % 2
        return False

    def _matroska(self) -> bool:
        at = 0
        while at < self._size:
            if not (header := self._element(at)):
                # Zeros that begin inside the element before are not padding.
                return not any(self._read(max(at - 16, 0), 32))
            element, at, size = header
            if size is not None:
                at += size
                if element == _SEGMENT:
                    break
        return at > self._size

    def _flv(self) -> bool:
        """Each tag is followed by its size, which some writers leave out of the last."""
        last = self._number(max(self._size - 4, 0), 4)
        if 11 <= last <= self._size - 4 and self._number(self._size - 3 - last, 3) == last - 11:
            return False
        at = self._number(5, 4) + 4
        while at < self._size:
            if self._read(at, 1)[0] & 0x1F not in (8, 9, 18):  # Sound, video and script.
                return False
            at += 15 + self._number(at + 1, 3)
        return at - 4 > self._size

    def _asf(self) -> bool:
        data = self._number(16, 8, "little")
        if data + 24 > self._size:
            return True
        end = data + self._number(data + 16, 8, "little")
        return self._read(data, 8) == _ASF_DATA and end > self._size

    def _mxf(self) -> bool:
        """A finished file's header gives the footer's offset."""
        size_bytes = self._number(16, 1)
        content = 17 + (size_bytes & 0x7F if size_bytes & 0x80 else 0)
        footer = self._number(content + 24, 8)
        return bool(footer) and self._read(footer, len(_MXF_FOOTER)) != _MXF_FOOTER

    def _ogg(self) -> bool:
        """A complete file has a complete last page, which is flagged as the end of its stream."""
        _, marker, page = self._tail().rpartition(b"OggS\0")
        if not marker or len(page) < 22:
            return True
        segments = page[21]
        return not page[0] & 4 or len(page) < 22 + segments + sum(page[22 : 22 + segments])

    def _program_stream(self) -> bool:
        _, marker, pack = self._tail().rpartition(_PACK_START)
        if not marker or len(pack) < 10:
            return bool(marker)
        at = 10 + (pack[9] & 7) if pack[0] >> 6 == 1 else 8  # MPEG-2 or MPEG-1.
        while pack[at : at + 3] == b"\0\0\1" and pack[at + 3 : at + 4] != b"\xb9":  # The end code.
            at += 6 + int.from_bytes(pack[at + 4 : at + 6])
        return at > len(pack)
