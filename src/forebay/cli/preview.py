"""`forebay preview`."""

from pathlib import Path
from typing import Annotated

import typer

import forebay as fb
from forebay._system.atomic import write_output
from forebay._system.terminal import plain
from forebay.cli.options import Data, ImageSize, Seed
from forebay.cli.printing import say


def preview(
    path: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG file.")] = Path(
        "preview.png"
    ),
    count: Annotated[int, typer.Option(min=1, max=1024, help="How many samples.")] = 24,
    image_size: ImageSize = 224,
    seed: Seed = 0,
) -> None:
    """Draw augmented samples with their labels, as training sees them."""
    from forebay.data.spec import Role
    from forebay.media.contact_sheet import as_picture, contact_sheet
    from forebay.train.presets import Preset

    if output.suffix.lower() != ".png":
        raise typer.BadParameter(f"{output} must end in .png.", param_hint="--output")
    data = fb.open(path)
    field = data._store.spec.fields[0]
    if not (field.timed or data._store.spec.is_labelled_image):
        raise typer.BadParameter(
            f"{data._store.path} holds neither images nor videos.", param_hint="PACK"
        )
    transform = Preset(image_size, 1, flip=False if field.timed else None).steps(data)
    with fb.Loader(
        data,
        count,
        shuffle=True,
        seed=seed,
        transform=transform,
        output="numpy",
        workers=0,
        rank=0,
        world_size=1,
    ) as loader:
        x, y = next(iter(loader))
    captions = [plain(data.classes[label]) if label >= 0 else "(no label)" for label in y]
    with write_output(output) as file:
        file.write(
            contact_sheet([as_picture(planes, field.role is Role.FLOW) for planes in x], captions)
        )
    say(f"Drew {len(y)} of the samples in {output}.")
