from typing import Annotated

import typer

import forebay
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
    svm,
    train,
    unpack,
    verify,
    warmup,
)
from forebay.cli.printing import reporting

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
    warmup.warmup,
):
    # TensorFX's --hidden-layers:N cannot be declared as a flag, so train takes unknown options.
    takes_unknown = command is train.train
    extras = dict.fromkeys(("allow_extra_args", "ignore_unknown_options"), takes_unknown)
    app.command(context_settings=extras)(command)


app.add_typer(svm.app, name="svm")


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


def main() -> None:
    with reporting():
        app(prog_name="forebay")
