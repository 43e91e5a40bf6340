"""Let other libraries save a pooled model: safetensors, and transformers' `save_pretrained`."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forebay._system.atomic import TEMPORARY_SUFFIX, sync_folder, writing
from forebay._system.held_signals import held_signals
from forebay._system.importing import when_imported
from forebay.memory.weights.rearranging import ResultsInPool
from forebay.memory.weights.tensor import Pooled
from forebay.memory.weights.writing import watch_safetensors

# Such as model.safetensors, model.fp16-00001-of-00002.safetensors, or the index of such shards.
_WEIGHTS = re.compile(r"(?P<stem>\w+)(?P<variant>\..+?)?(-\d{5}-of-\d{5})?\.safetensors")
_INDEX = re.compile(r"(?P<stem>\w+)\.safetensors\.index(?P<variant>\..+)?\.json")


@functools.cache
def watch_savers() -> None:
    """A pooled module may become part of a model of transformers, which is imported only later."""
    watch_safetensors()
    when_imported("transformers.modeling_utils", _watch_save_pretrained)


def _watch_save_pretrained(models: Any) -> None:
    kind = models.PreTrainedModel
    save = kind.save_pretrained

    # transformers has no hook for saving.
    @functools.wraps(save)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        is_pooled = any(isinstance(parameter, Pooled) for parameter in self.parameters())
        if not is_pooled or os.path.isfile(save_directory):
            return save(self, save_directory, *args, **kwargs)
        in_pool = ResultsInPool()  # type: ignore[no-untyped-call]
        with _folder_aside(Path(save_directory)) as aside, in_pool:
            return save(self, str(aside), *args, **kwargs)

    kind.save_pretrained = save_pretrained


@contextlib.contextmanager
def _folder_aside(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` if the block succeeds.

    transformers deletes an earlier save's shards first, and then writes the new ones in turn.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", folder)
    with scratch:
        # `push_to_hub` names the repository after the folder.
        yield (aside := Path(scratch.name, Path(os.path.abspath(folder)).name))
        with writing(folder):
            _move_files(aside, folder)


def _move_files(aside: Path, folder: Path) -> None:
    names = [path.relative_to(aside) for path in aside.rglob("*") if path.is_file()]
    for name in names:
        with (aside / name).open("rb") as file:
            os.fsync(file.fileno())
    with held_signals:
        # An index comes after its shards.
        for name in sorted(names, key=lambda name: name.suffix != ".safetensors"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(aside / name, folder / name)
        sync_folder(folder)
        # The rest of an earlier save of the same weights could be loaded in place of this one.
        saved = {_weights_in(str(name)) for name in names} - {None}
        for path in list(folder.iterdir()):
            if _weights_in(path.name) in saved and Path(path.name) not in names:
                path.unlink(missing_ok=True)


def _weights_in(name: str) -> tuple[str, ...] | None:
    """Return the stem and the variant, if a file holds weights or their index."""
    match = _WEIGHTS.fullmatch(name) or _INDEX.fullmatch(name)
    return match.group("stem", "variant") if match else None
