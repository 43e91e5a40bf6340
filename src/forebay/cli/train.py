"""`forebay train`."""

from pathlib import Path
from typing import Annotated

import typer

from forebay.cli.options import BatchSize, ClipLength, ImageSize, Memory, Seed, Workers
from forebay.cli.printing import say


def train(
    data_train: Annotated[
        str, typer.Option(metavar="PATH", help="A pack of images or videos, or a folder of images.")
    ],
    output: Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")],
    data_eval: Annotated[str | None, typer.Option(metavar="PATH", help="Held-out data.")] = None,
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="cnn, alexnet, resnet18, resnet50 or package.module:factory."
        ),
    ] = "resnet18",
    image_size: ImageSize = 224,
    min_area: Annotated[
        float, typer.Option(min=0, max=1, help="The least share of an image that a crop keeps.")
    ] = 0.08,
    flip: Annotated[
        bool | None,
        typer.Option(help="Mirror half of the training samples. [default: not for flow]"),
    ] = None,
    clip_length: ClipLength = 10,
    batch_size: BatchSize = 128,
    epochs: Annotated[int, typer.Option(min=1)] = 10,
    max_steps: Annotated[
        int | None, typer.Option(min=1, help="Stop after this many steps.")
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0)] = 1e-3,
    seed: Seed = 0,
    memory: Memory = None,
    workers: Workers = None,
    device: str = "cpu",
) -> None:
    """Train a classifier."""
    from forebay.train.images import ImageJob, train_images

    job = ImageJob(
        data_train,
        data_eval,
        model,
        image_size,
        min_area,
        flip,
        clip_length,
        batch_size,
        epochs,
        max_steps,
        learning_rate,
        seed,
    )
    result = train_images(job, output, memory, workers, device)
    accuracy = f" Accuracy {result.metrics['accuracy']:.1%}." if result.metrics else ""
    say(
        f"Trained for {result.steps:,} steps in {result.seconds:.1f} s.{accuracy} "
        f"The run is in {output}."
    )
