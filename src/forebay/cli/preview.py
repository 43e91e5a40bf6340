from pathlib import Path
from typing import Annotated

import typer

import forebay as fb
from forebay._system.atomic import write_output
from forebay._system.local_paths import local_path
from forebay.cli.options import Data, ImageSize, Seed
from forebay.cli.printing import say


def preview(
    path: Data,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG file.")] = Path(
        "preview.png"
    ),
    count: Annotated[int, typer.Option(min=1, max=1024, help="The number of samples.")] = 24,
    image_size: ImageSize = 224,
    seed: Seed = 0,
) -> None:
    """Draw augmented samples as training sees them, with labels, boxes, masks and captions."""
    from forebay.cli.drawing import Drawing
    from forebay.media.contact_sheet import contact_sheet
    from forebay.train.tasks.presets import Preset

    output = local_path(output, "--output")
    if output.suffix.lower() != ".png":
        raise typer.BadParameter(f"{output} must end in .png.", param_hint="--output")
    data = fb.open(path)
    spec = data._store.spec
    if not any(field.role.has_pixels for field in spec.fields):
        raise typer.BadParameter(
            f"{data._store.path} holds no images, videos, masks or flow.", param_hint="PACK"
        )
    is_video = any(field.timed for field in spec.fields)
    transform = Preset(image_size, 1, flip=False if is_video else None).steps(data)
    with fb.Loader(
        data,
        count,
        shuffle=True,
        seed=seed,
        transform=transform,
        collate=list,
        output="numpy",
        workers=0,
        rank=0,
        world_size=1,
    ) as loader:
        samples = next(iter(loader))
    sheet = contact_sheet([Drawing(spec, data.classes, sample).tile() for sample in samples])
    with write_output(output) as file:
        file.write(sheet)
    say(f"Drew {len(samples)} of the samples in {output}.")
