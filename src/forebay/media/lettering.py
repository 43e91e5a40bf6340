"""Wrap text to a given width, in a font that has its letters."""

import contextlib
import functools
import importlib.util
from pathlib import Path
from typing import TypeAlias

from PIL import ImageFont

from forebay._system.terminal import plain

Font: TypeAlias = ImageFont.FreeTypeFont | ImageFont.ImageFont

# Pillow's own font has little but ASCII. These come with Linux, macOS and Windows.
_SYSTEM_FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "msyh.ttc", "malgun.ttf")
_NO_CHARACTER = "\U0010ffff"


@functools.cache
def _fallback_fonts(size: int) -> list[Font]:
    spec, names, fonts = importlib.util.find_spec("matplotlib"), list(_SYSTEM_FONTS), []
    if spec and spec.origin:
        names.insert(0, str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"))
    for name in names:
        with contextlib.suppress(OSError):
            fonts.append(ImageFont.truetype(name, size))
    return list(fonts)


@functools.cache
def _default_font(size: int) -> Font:
    return ImageFont.load_default(size)


@functools.lru_cache(4096)
def _lacks(font: Font, letter: str) -> bool:
    return bytes(font.getmask(letter)) == bytes(font.getmask(_NO_CHARACTER))


def font_for(text: str, size: int) -> Font:
    """Return the first font that lacks the fewest letters. A missing letter shows as a box."""
    if not (letters := {letter for letter in text if not letter.isascii()}):
        return _default_font(size)
    fonts = _default_font(size), *_fallback_fonts(size)
    return min(fonts, key=lambda font: sum(_lacks(font, letter) for letter in letters))


def wrap(text: str, width: int, most_lines: int, size: int) -> list[tuple[str, Font]]:
    """Lines of at most `width` pixels, broken at spaces where there are any, each with its font."""
    # More letters than pixels can never be shown, and a caption may be a whole book.
    rest = plain(" ".join(text.split())[: width * most_lines])
    font, lines = font_for(rest, size), list[str]()
    while rest and len(lines) < most_lines:
        line, is_last = rest[:width], len(lines) + 1 == most_lines
        while len(line) > 1 and font.getlength(line) > width:
            line = line[:-2] + "…" if is_last else line[:-1]
        if not is_last and rest[len(line) :][:1].strip() and " " in line:
            line = line.rpartition(" ")[0]
        lines.append(line)
        rest = rest[len(line) :].lstrip()
    return [(line, font) for line in lines]
