"""The list of commands, and how the program ends: 2 for a wrong call, 1 for bad data."""

import sys
import warnings
from typing import Annotated, Any

import typer

import forebay
from forebay._system.terminal import plain
from forebay.cli import (
    bench,
    demo,
    diagnose,
    evaluate,
    info,
    pack,
    predict,
    preview,
    report,
    train,
    unpack,
    verify,
)
from forebay.cli.printing import as_flags
from forebay.errors import ForebayError, UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for command in (
    demo.demo,
    pack.pack,
    info.info,
    verify.verify,
    preview.preview,
    bench.bench,
    unpack.unpack,
    train.train,
    evaluate.evaluate,
    predict.predict,
    diagnose.diagnose,
    report.report,
):
    # TensorFX's --hidden-layers:N is no flag that can be declared.
    is_open = command is train.train
    extras = dict.fromkeys(("allow_extra_args", "ignore_unknown_options"), is_open)
    app.command(context_settings=extras)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"forebay {forebay.__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Train on more than fits in memory, at the speed of data that fits."""


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"Warning: {as_flags(plain(str(message)))}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app(prog_name="forebay")
    except ForebayError as error:
        print(f"Error: {as_flags(plain(str(error)))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
