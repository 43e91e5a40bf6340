import contextlib
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

import forebay as fb
from forebay._system.local_paths import local_path
from forebay._system.sizes import format_size
from forebay.cli.printing import say

_MEMORY = "40MB"


def demo(
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep the images, packs and run in this new folder."),
    ] = None,
) -> None:
    """Generate images, pack them, and train and evaluate a model. Nothing is downloaded."""
    output = output and local_path(output, "--output")
    with contextlib.ExitStack() as stack:
        folder = output or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forebay-")))
        _run(folder)
    if output:
        pack = output / "train.fb"
        say(f"The images, packs and run are in {output}. Try: forebay preview {pack}")
    else:
        say("To keep the images, packs and run, pass --output DIR.")


def _run(folder: Path) -> None:
    started = time.perf_counter()
    say("1. Drawing handwritten digits over photographs")
    from forebay.data.sources.demo_images import write_demo_images
    from forebay.train.run_folder import check_unused
    from forebay.train.settings import Settings
    from forebay.train.tasks.job import Job, Resources
    from forebay.train.tasks.running import train

    check_unused(folder)
    write_demo_images(folder / "images")

    say("2. Packing them (the first run also compiles the kernels)")
    packs = {
        name: fb.pack(folder / "images" / name, folder / f"{name}.fb") for name in ("train", "eval")
    }
    for name, data in packs.items():
        say(f"   {name}: {len(data):,} JPEGs, {format_size(data.nbytes)}")

    nbytes = format_size(sum(data.nbytes for data in packs.values()))
    say(f"3. Training a small network on those {nbytes}, with a memory budget of {_MEMORY[:-2]} MB")
    job = Job(
        data_train=str(folder / "train.fb"),
        data_eval=str(folder / "eval.fb"),
        model="cnn",
        image_size=32,
        min_area=0.6,
        flip=False,
        batch_size=64,
        learning_rate=3e-3,
    )
    result = train(job, Settings(epochs=3), Resources(_MEMORY, 2, "cpu"), folder / "run")
    say(
        f"Accuracy on {len(packs['eval'])} held-out images: {result.metrics['accuracy']:.1%} "
        f"(the commonest digit is {result.metrics['baseline']:.1%}), "
        f"after {time.perf_counter() - started:.0f} s in all."
    )
