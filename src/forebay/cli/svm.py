"""`forebay svm train`, `predict`, `scale` and `grid`, with the arguments of LIBSVM's programs."""

import contextlib
import math
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import typer

from forebay._system.local_paths import local_path
from forebay._system.options import check_int, real
from forebay.cli.printing import reporting
from forebay.errors import UsageError

_TRAIN_HELP = """Usage: forebay svm train [options] DATA [MODEL]

  -s TYPE    0 C-SVC (default), 1 nu-SVC, 2 one-class, 3 epsilon-SVR, 4 nu-SVR
  -t KERNEL  0 linear, 1 polynomial, 2 RBF (default), 3 sigmoid, 4 precomputed
  -d DEGREE  the polynomial kernel's degree (3)
  -g GAMMA   the kernel's gamma (1 / features)
  -r COEF0   the constant in the polynomial and sigmoid kernels (0)
  -c COST    the penalty C (1)
  -n NU      nu for nu-SVC, one-class and nu-SVR (0.5)
  -p EPSILON the epsilon in epsilon-SVR's loss (0.1)
  -m MB      the solver's memory budget (most of the free memory)
  -e TOL     the stopping tolerance (0.001)
  -h 0|1     use the shrinking heuristic (1)
  -b 0|1     fit probabilities too (0)
  -wLABEL W  multiply C by W for this class
  -v FOLDS   cross-validate, and write no model
  -o CORES   the number of threads (one per CPU)
  -u GPU     fit on this GPU
  -q         print only results, and show no progress bar

  --working-set-size N  variables per solver round (chosen from the data and the budget)
  --log FILE            log each round's gap, objectives and hinge loss, as text or .csv
  --plot FILE           plot the same values, as .png, .svg or .pdf"""
_GRID_HELP = """Usage: forebay svm grid [options] DATA

  -log2c FIRST,LAST,STEP  the powers of two to try as C (-5,15,2)
  -log2g FIRST,LAST,STEP  the powers of two to try as gamma (3,-15,-2)
  -v FOLDS                the number of cross-validation folds (5)
  --log FILE              log each point's score, as text or .csv
  --plot FILE             plot a heat map, as .png, .svg or .pdf (DATA's name plus .png)

The options of `forebay svm train` also apply, except -c, -g and -b."""
_PREDICT_HELP = """Usage: forebay svm predict [options] DATA MODEL OUTPUT

  -b 0|1  write probabilities too (0)
  -q      print nothing"""
_SCALE_HELP = """Usage: forebay svm scale [options] DATA > SCALED

  -l LOWER        the lower limit of scaled features (-1)
  -u UPPER        the upper limit of scaled features (1)
  -y LOWER UPPER  scale the targets too
  -s FILE         save the ranges
  -r FILE         use the ranges saved in this file"""

# Each flag's default, minimum and maximum. A flag with an int minimum takes integers.
_TRAIN: dict[str, tuple[Any, Any, Any]] = {
    "s": (0, 0, 4),
    "t": (2, 0, 4),
    "d": (3, 0, 1 << 20),
    "g": (0.0, 0.0, math.inf),
    "r": (0.0, -math.inf, math.inf),
    "c": (1.0, 1e-300, math.inf),
    "n": (0.5, 1e-300, 1.0),
    "p": (0.1, 0.0, math.inf),
    "m": (None, 1e-3, math.inf),
    "e": (1e-3, 1e-300, math.inf),
    "h": (1, 0, 1),
    "b": (0, 0, 1),
    "v": (None, 2, None),
    "o": (-1, -1, 1024),
    "u": (None, 0, 1024),
    "-working-set-size": (None, 2, None),
}
_POWERS = {"log2c": "-5,15,2", "log2g": "3,-15,-2"}
_MOST_POWERS, _LARGEST_POWER = 1000, 200.0

app = typer.Typer(
    help="LIBSVM's programs: train, predict, scale and grid.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
_RAW = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _parse(
    arguments: list[str], counts: dict[str, int], files: range, usage: str
) -> tuple[list[tuple[str, list[str]]], list[Path]]:
    """The flags with their values, and the files. `counts` says how many values each flag has."""
    if "--help" in arguments or arguments == ["-h"]:
        print(usage)
        sys.exit(0)
    flags, paths, rest = [], [], list(arguments)
    while rest:
        if not (word := rest.pop(0)).startswith("-"):
            paths.append(local_path(word, "forebay svm"))
            continue
        if word.startswith("--") and "=" in word:
            word, value = word.split("=", 1)
            rest.insert(0, value)
        name = "w" if re.fullmatch(r"-w[-+]?\d+", word) else word[1:]
        count = None if word == "-w" else counts.get(name)
        if count is None or len(rest) < count:
            raise UsageError(f"{word} is no flag here, or lacks its value.\n{usage}")
        flags.append((word[1:], [rest.pop(0) for _ in range(count)]))
    if len(paths) not in files:
        raise UsageError(f"Those are not the files that it takes.\n{usage}")
    _check_distinct(paths)
    return flags, paths


def _check_distinct(paths: list[Path]) -> None:
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("One file is named twice, so an input would be written over.")


def _number(flag: str, text: str, least: Any = -math.inf, most: Any = math.inf) -> Any:
    value: Any = text
    with contextlib.suppress(ValueError):
        value = type(least)(text)
    return (check_int if isinstance(least, int) else real)(f"-{flag}", value, least, most)


def _powers(flag: str, text: str) -> list[float]:
    numbers = [_number(flag, part, -_LARGEST_POWER, _LARGEST_POWER) for part in text.split(",")]
    if len(numbers) == 1:
        return numbers
    if len(numbers) == 3 and numbers[2]:
        first, last, step = numbers
        if 0 <= (steps := (last - first) / step + 1e-9) < _MOST_POWERS:
            return [first + at * step for at in range(int(steps) + 1)]
    raise UsageError(
        f"-{flag} takes one power, or FIRST,LAST,STEP such as {_POWERS[flag]}, where up to "
        f"{_MOST_POWERS:,} steps lead from the first to the last. It got {text!r}."
    )


def _solver_flags(
    arguments: list[str], names: Iterable[str], files: range, usage: str
) -> tuple[dict[str, Any], list[Path]]:
    counts = dict.fromkeys([*names, "w", "-log", "-plot"], 1) | {"q": 0}
    given, paths = _parse(arguments, counts, files, usage)
    flags: dict[str, Any] = {name: row[0] for name, row in _TRAIN.items()}
    flags |= {"w": {}, "q": False, "-log": None, "-plot": None}
    for name, values in given:
        if name[0] == "w":
            flags["w"][int(name[1:])] = _number(name, values[0], 1e-300)
        elif name in _POWERS:
            flags[name] = _powers(name, values[0])
        elif name in ("-log", "-plot"):
            flags[name] = local_path(values[0], f"-{name}")
        else:
            flags[name] = name == "q" or _number(name, values[0], *_TRAIN[name][1:])
    return flags, paths


def _check_outputs(flags: dict[str, Any], named_files: list[Path]) -> None:
    """Check the output paths before training, which may take hours."""
    if flags["-plot"] and flags["-plot"].suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--plot takes a .png, .svg or .pdf file, not {flags['-plot']}.")
    outputs = [path for name in ("-log", "-plot") if (path := flags[name])]
    _check_distinct(outputs + named_files)
    for path in outputs:
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"Cannot write {path}. Name a file in a folder that exists.")


def _train(arguments: list[str]) -> None:
    flags, (data, *model) = _solver_flags(arguments, _TRAIN, range(1, 3), _TRAIN_HELP)
    if flags["s"] == 2 and flags["b"]:
        raise UsageError("A one-class SVM has no probabilities. Leave -b 1 out.")
    if flags["v"] and (flags["-log"] or flags["-plot"]):
        raise UsageError("--log and --plot show the rounds of one fit. Leave them out, or -v.")
    output = model[0] if model else Path(f"{data.name}.model")
    _check_outputs(flags, [data, output])
    from forebay.svm import _programs

    for line in _programs.train(flags, data, output):
        print(line)


def _grid(arguments: list[str]) -> None:
    names = {*_TRAIN, *_POWERS} - set("cgb")
    flags, (data,) = _solver_flags(arguments, names, range(1, 2), _GRID_HELP)
    if flags["s"] in (1, 2):
        raise UsageError(f"-s {flags['s']} has no C to search for. The grid takes -s 0, 3 or 4.")
    if "log2g" in flags and flags["t"] in (0, 4):
        raise UsageError(f"The kernel of -t {flags['t']} has no gamma. Leave -log2g out.")
    flags = {name: _powers(name, text) for name, text in _POWERS.items()} | flags
    flags |= {"v": flags["v"] or 5, "-plot": flags["-plot"] or Path(f"{data.name}.png")}
    _check_outputs(flags, [data])
    from forebay.svm import _programs

    for line in _programs.grid(flags, data):
        print(line)


def _predict(arguments: list[str]) -> None:
    given, (data, model, output) = _parse(arguments, {"b": 1, "q": 0}, range(3, 4), _PREDICT_HELP)
    probable = _number("b", dict(given).get("b", ["0"])[0], 0, 1)
    from forebay.svm import _programs

    for line in _programs.predict(data, model, output, bool(probable)):
        if "q" not in dict(given):
            print(line)


def _scale(arguments: list[str]) -> None:
    counts = dict.fromkeys("lusr", 1) | {"y": 2}
    given, (data,) = _parse(arguments, counts, range(1, 2), _SCALE_HELP)
    flags = {"l": ["-1"], "u": ["1"]} | dict(given)
    lower, upper = (_number(name, flags[name][0]) for name in "lu")
    y = [_number("y", text) for text in flags.get("y", [])] or None
    save, restore = (
        local_path(flags[name][0], f"-{name}") if name in flags else None for name in "sr"
    )
    if lower >= upper or (y and y[0] >= y[1]):
        raise UsageError("Each lower limit must be below its upper limit.")
    if save and (restore or save.resolve() == data.resolve()):
        raise UsageError("-s takes a new file, and does not go with -r.")
    from forebay.svm._scaling import scale

    sys.stdout.writelines(scale(data, (lower, upper), y, save, restore))


def _add(name: str, program: Callable[[list[str]], None], text: str) -> Callable[[], None]:
    """Register a program as a subcommand, and return an entry point that runs it standalone."""

    def command(context: typer.Context) -> None:
        program(context.args)

    def main() -> None:
        with reporting():
            program(sys.argv[1:])

    app.command(name, help=text, context_settings=_RAW, add_help_option=False)(command)
    return main


train_main = _add("train", _train, "Train a model, or cross-validate.")
predict_main = _add("predict", _predict, "Predict with a model.")
scale_main = _add("scale", _scale, "Scale features to a range.")
_add("grid", _grid, "Search for C and gamma by cross-validation, and draw a heat map.")
