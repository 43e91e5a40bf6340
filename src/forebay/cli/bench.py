import itertools
import time
from typing import Annotated

import typer

import forebay as fb
from forebay._system.options import choice
from forebay.cli.options import AsJson, BatchSize, ClipLength, Data, ImageSize, Memory, Workers
from forebay.cli.printing import say, say_json

_SHUFFLES: dict[str, bool | str] = {"random": True, "blocks": "blocks", "none": False}


def bench(
    path: Data,
    batch_size: BatchSize = 64,
    image_size: ImageSize = 224,
    clip_length: ClipLength = 10,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 5.0,
    shuffle: Annotated[
        str, typer.Option(metavar="random|blocks|none", help="The order of samples.")
    ] = "random",
    memory: Memory = None,
    workers: Workers = None,
    as_json: AsJson = False,
) -> None:
    """Measure how many samples per second this machine can load."""
    from forebay.train.tasks.presets import Preset

    order, data = _SHUFFLES[choice("--shuffle", shuffle, _SHUFFLES)], fb.open(path)
    transform = Preset(image_size, clip_length).steps(data)
    started = time.perf_counter()
    with fb.Loader(
        data,
        batch_size,
        shuffle=order,
        transform=transform,
        memory=memory,
        workers=workers,
        output="numpy",
        with_index=True,
    ) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        next(batches)
        first_batch, samples = time.perf_counter() - started, 0
        started = time.perf_counter()
        for *_, indices in batches:
            samples += len(indices)
            if (elapsed := time.perf_counter() - started) >= seconds:
                break
        plan = repr(loader)
    if as_json:
        figures = {"samples_per_s": samples / elapsed, "samples": samples, "seconds": elapsed}
        say_json({**figures, "first_batch_seconds": first_batch, "batch_size": batch_size})
        return
    say(plan)
    say(f"{samples / elapsed:,.0f} samples a second, over {elapsed:.1f} s.")
    say(f"The first batch took {first_batch:.2f} s.")
