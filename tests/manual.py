"""Run the manual's examples, and compare what they print with what their comments promise.

A comment at the end of a `print(...)` line is the output of its first call. In such a comment,
`...` stands for any text, and `about 0.88` for a number within 3% of 0.88. A comment at
the end of a command is its standard output.
"""

import io
import math
import re
import shlex
import sys
from pathlib import Path

from making import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_PROMISE = re.compile(r"\s*print\(.*\)  # (.*)")
_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def promises(block):
    """The promised output of each line that has one, by its number."""
    lines = enumerate(map(_PROMISE.fullmatch, block.splitlines()), 1)
    return {number: found[1] for number, found in lines if found}


def fulfils(printed, promise):
    parts = re.split(rf"about {_NUMBER}", " ".join(promise.split()))
    texts = (".*".join(map(re.escape, text.split("..."))) for text in parts[::2])
    found = re.fullmatch(_NUMBER.join(texts), " ".join(printed.split()))
    return bool(found) and all(
        math.isclose(float(number), float(promised), rel_tol=0.03)
        for number, promised in zip(found.groups(), parts[1::2], strict=True)
    )


def run(block, names, title):
    """Run one example with the variables in `names`, to which it adds its own."""
    printed = {}

    def record(*values, **options):
        print(*values, **options, file=(text := io.StringIO()))
        printed.setdefault(sys._getframe(1).f_lineno, text.getvalue())

    names["print"] = record
    exec(compile(block, title, "exec"), names)
    for line, promise in promises(block).items():
        found = printed.get(line)
        assert found is not None, f"{title} never prints {promise!r}."
        assert fulfils(found, promise), f"{title} promises {promise!r}, but prints {found!r}."


def commands(page):
    """The lines of a page's shell examples, with continued lines joined."""
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def run_command(line, command):
    """Run one line of `commands` with the `command` fixture. It may end in `> FILE`."""
    line, _, promise = line.partition("  # ")
    line, _, file = line.partition(" > ")
    printed = command(*shlex.split(line)[1:]).out
    if file:
        Path(file).write_text(printed)
    assert not promise or fulfils(printed, promise), f"{line} prints {printed!r}, not {promise!r}."


def needs_peers(block):
    """Whether an example needs timm or torchvision, and so is run by tests/peers."""
    return bool(re.search(r"^(import|from) (timm|torchvision)", block, re.MULTILINE))


def downloaded_model(block):
    """The name of the language model that an example downloads, if any."""
    return found[1] if (found := re.search(r'name = "([\w-]+/[\w.-]+)"', block)) else None
