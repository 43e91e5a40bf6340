"""The public surface, read from the code. Run this to write the reference pages in docs/."""

import inspect
import re
import textwrap
import tomllib
from pathlib import Path

import typer

import forebay as fb
from forebay import hf
from forebay.cli import svm
from forebay.cli.app import app
from forebay.diagnosis.watching import Watched
from forebay.memory.pool import Handle
from forebay.memory.stats import Stats
from forebay.train.loop import Result

DOCS = Path(__file__).parents[1] / "docs"
MODULES = {"fb": fb, "T": fb.transforms, "hf": hf, "fb.svm": fb.svm, "fb.errors": fb.errors}
# What public calls return. Programs use these objects, but never name their classes.
RETURNED = {"pool.put(...)": Handle, "pool.stats": Stats, "fb.watch(...)": Watched}
RETURNED |= {"fb.fit(...)": Result}
LIBSVM = {
    "train": svm._TRAIN_HELP,
    "predict": svm._PREDICT_HELP,
    "scale": svm._SCALE_HELP,
    "grid": svm._GRID_HELP,
}
AS_FOR_SVC = "It takes scikit-learn's arguments, and the additions of [`SVC`](#fbsvmsvc)."
NOTICE = "<!-- Written by `make reference`. Change the code, and not this page. -->\n"


def exported():
    for prefix, module in MODULES.items():
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{prefix}.{name}", value
    yield from RETURNED.items()


def call(name, value):
    """How it is called, with defaults and without types."""
    is_made_for_us = value in (fb.Dataset, fb.Report, *RETURNED.values())
    if is_made_for_us or (inspect.isclass(value) and issubclass(value, Exception)):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def members(value):
    """The public members that forebay's own classes give it, and their docstrings."""
    found = {}
    if value is hf.Trainer:  # It only overrides transformers' methods.
        return found
    for owner in reversed(value.__mro__ if inspect.isclass(value) else ()):
        if not owner.__module__.startswith("forebay"):
            continue
        for name in vars(owner):
            if re.fullmatch(r"_.*|set_\w+_request", name):
                continue
            if inspect.isfunction(member := getattr(owner, name)):
                found[call(name, member)] = inspect.getdoc(member)
            elif isinstance(member, property):
                found[name] = inspect.getdoc(member)
    return found


def attributes(value):
    """Those that its docstring lists."""
    section = inspect.getdoc(value).partition("Attributes:\n")[2]
    return re.findall(r"^(\w+):", textwrap.dedent(section), re.MULTILINE)


def commands():
    program = typer.main.get_command(app)
    return {name: command for name, command in program.commands.items() if name != "svm"}


def pinned():
    """A line for each name, member and flag."""
    for name, value in exported():
        yield call(name, value)
        yield from (f"{name}.{member}" for member in sorted([*members(value), *attributes(value)]))
    for name, command in commands().items():
        for option in command.params:
            default = "" if option.default is None else f" = {option.default}"
            yield f"forebay {name} {' '.join(option.opts + option.secondary_opts)}{default}"
    yield from tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["project"]["scripts"]
    for name, text in LIBSVM.items():
        letters = re.findall(r"^  (-[a-z])(?!og2)", text, re.MULTILINE)
        yield f"forebay svm {name} {' '.join(letters)}"
        for flag in re.findall(r"^  (--[a-z-]+|-log2.)", text, re.MULTILINE):
            yield f"forebay svm {name} {flag}"


def prose(docstring):
    """A docstring as Markdown, with its arguments as a list."""
    text, *sections = re.split(r"^ *(?:Args|Attributes):\n", docstring, flags=re.MULTILINE)
    entries = re.sub(r"\n +", " ", "".join(map(textwrap.dedent, sections)))
    return f"{text.strip()}\n\n" + re.sub(r"(?m)^([\w, ]+):", r"- `\1`:", entries)


def one_line(docstring):
    return " ".join(re.sub(r"(?m)^    (.*)", r"For example, `\1`.", docstring).split())


def api_page():
    parts = [NOTICE, "# API\n", "`T` is `forebay.transforms`, and `hf` is `forebay.hf`."]
    parts.append("The estimators also have scikit-learn's methods and fitted attributes.")
    parts.append("Names that are not on this page are private.")
    parts.append("[Concepts](concepts.md) explains terms such as pack, budget and pool.\n")
    shared = inspect.getdoc(fb.svm.SVC).partition("\n\n")[2]
    for name, value in exported():
        parts.append(f"## {name}\n")
        if (line := call(name, value)) != name:
            parts.append(f"```text\n{textwrap.fill(line, 100, subsequent_indent='    ')}\n```\n")
        docstring = inspect.getdoc(value)
        if value is not fb.svm.SVC:  # The estimators share a text, which the page shows once.
            docstring = docstring.replace(shared, AS_FOR_SVC)
        parts.append(prose(docstring).strip() + "\n")
        if found := members(value):
            rows = (f"| `{m}` | {one_line(doc or '')} |" for m, doc in found.items())
            parts.append("\n".join(["| Member | Description |", "|---|---|", *rows]) + "\n")
    return "\n".join(parts)


def commands_page():
    parts = [NOTICE, "# Commands\n"]
    parts.append("A command exits with status 2 for invalid arguments, and 1 for bad data.")
    parts.append("`python -m forebay` runs the same program as `forebay`.\n")
    for name, command in commands().items():
        parts += f"## forebay {name}\n", f"{inspect.cleandoc(command.help)}\n"
        parts.append("| Argument | Description |\n|---|---|")
        for option in command.params:
            flags = option.opts + option.secondary_opts if option.opts[0][0] == "-" else []
            words = " ".join(filter(None, [", ".join(flags), option.metavar])).replace("|", r"\|")
            default = "" if option.default in (None, False) else f" [default: {option.default}]"
            text = ((option.help or "") + default).strip()
            parts.append(f"| `{words}` | {text}{' Required.' * bool(flags and option.required)} |")
        parts.append("")
    for name, text in LIBSVM.items():
        parts += f"## forebay svm {name}\n", f"```text\n{text}\n```\n"
    return "\n".join(parts)


PAGES = {"api.md": api_page, "commands.md": commands_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
