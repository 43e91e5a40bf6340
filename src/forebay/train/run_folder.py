import contextlib
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from forebay._system.atomic import TEMPORARY_SUFFIX, locked, write_bytes, writing
from forebay._system.terminal import some, warn
from forebay.data.format.destination import contents
from forebay.data.tables.schema import FILES
from forebay.diagnosis.curve import continued
from forebay.diagnosis.report import Report
from forebay.diagnosis.stored import (
    METRICS_NAME,
    PAGE_NAME,
    TRACE_NAME,
    metrics_trace,
    store_report,
)
from forebay.diagnosis.trace import Trace
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.storage import Weights
from forebay.train.fingerprints import Fingerprints, differing
from forebay.train.state_file import NewerFormatError, read_outline, read_state, write_state

VERSION = 2
JOB_NAME = "job.yaml"
WEIGHTS_NAME = "model/model.safetensors"
BEST_NAME = "checkpoints/best.safetensors"
CARD_NAME = "model/model.json"
PACK_NAMES = ("data/train.fb", "data/eval.fb")

_FORMAT = "forebay-job"
_CHECKPOINT = re.compile(r"step-(\d+)\.safetensors")
_MAY_CHANGE = ("epochs", "max_steps", "ranks", "data_train", "data_eval", "fingerprints", "start")
WEIGHTS_FILE = "the file of --weights"
"""The name of its fingerprint."""


def new_folder() -> Path:
    """Make the first of `run`, `run-2` and so on that does not exist. No other process gets it."""
    for number in itertools.count(1):
        path = Path("run" if number == 1 else f"run-{number}")
        with writing(path), contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def check_unused(path: Path) -> None:
    names = contents(path) if path.is_dir() else [path.name] if path.exists() else []
    if names := [name for name in names if not name.endswith(TEMPORARY_SUFFIX)]:
        raise UsageError(f"{path} holds {some(names)} already. Give a new or empty output folder.")


def read_versioned(path: Path, kind: str) -> dict[str, Any]:
    """Read one of a run's YAML or JSON files, and check its format and version."""
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except OSError as error:
        raise DataError(
            f"Could not read {path}: {error.strerror}. Is this a run's folder?"
        ) from None
    except (ValueError, yaml.YAMLError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.pop("format", None) != kind:
        raise DataError(f"{path} is damaged, or forebay did not write it.")
    if content.pop("version", None) not in range(1, VERSION + 1):
        raise DataError(f"{path} is from a newer forebay. Upgrade to read it.")
    return content


def of_model(run: Path, name: str) -> Path:
    """Return the path of a model's file, given a run's folder or just its `model` folder."""
    return run / name if (run / name).parent.is_dir() else run / Path(name).name


def read_card(run: Path) -> dict[str, Any]:
    return read_versioned(of_model(run, CARD_NAME), "forebay-model")


class RunFolder:
    """Reads and writes the files of one run: its job, metrics, checkpoints, model and report."""

    def __init__(self, path: Path, *, is_named: bool = True) -> None:
        """`is_named` says that the user chose the path, so that the same call finds it again."""
        self.path = path
        self.how_to_resume = (
            "Run again to go on." if is_named else f'To go on, pass output="{path}".'
        )
        self._board: Any = None

    @contextlib.contextmanager
    def claimed(
        self, job: dict[str, Any], check: Callable[[dict[str, Any]], None] | None = None
    ) -> Iterator[None]:
        """Hold the folder for this job, which must be the one whose checkpoints are there.

        `check` is given the stored job of a run that is about to resume, and may refuse it.
        """
        job = json.loads(json.dumps(job))
        with contextlib.ExitStack() as stack:
            if not (self.path / JOB_NAME).exists():
                check_unused(self.path)
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(locked(self.path, wait=False))
                except BlockingIOError:
                    raise UsageError(f"Another run is using {self.path}. Stop it first.") from None
                if (self.path / JOB_NAME).exists():
                    job = self._take_over(stored := self.stored_job(), job)
                    if check and self.checkpoints():
                        check(stored)
                self._write_job(job)
                for name in ("model", "checkpoints", "."):
                    (self.path / name).mkdir(exist_ok=True)
                    for leftover in (self.path / name).glob(f".*{TEMPORARY_SUFFIX}"):
                        leftover.unlink()
            stack.callback(lambda: self._board and self._board.close())
            yield

    def _write_job(self, job: dict[str, Any]) -> None:
        described = {"format": _FORMAT, "version": VERSION, **job}
        write_bytes(self.path / JOB_NAME, yaml.safe_dump(described, sort_keys=False).encode())

    def add_fingerprints(self, fingerprints: Fingerprints) -> None:
        """Check and keep what is known only after the folder has been claimed."""
        job = self.stored_job()
        if self.checkpoints():
            self._refuse(_changes(job, job | {"fingerprints": fingerprints}))
        self._write_job(job | {"fingerprints": job.get("fingerprints", {}) | fingerprints})

    def stored_job(self) -> dict[str, Any]:
        """Return the stored description of the job, which is empty for a new run."""
        path = self.path / JOB_NAME
        job = read_versioned(path, _FORMAT) if path.exists() else {}
        # Earlier releases left `repeats` out of a loader's order when it was 1.
        return {"repeats": 1} | job if "order_version" in job else job

    def _take_over(self, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """Return the job to store in place of the old one."""
        changes = _changes(old, new)
        if self.checkpoints():
            self._refuse(changes)
            fingerprints = old.get("fingerprints", {}) | new.get("fingerprints", {})
            kept = {name: value for name, value in new.items() if name != "start"}
            start = {"start": old["start"]} if "start" in old else {}
            return kept | start | {"fingerprints": fingerprints}
        if changes or old.get("start") != new.get("start"):  # That job has no checkpoint.
            for name in (WEIGHTS_NAME, BEST_NAME, CARD_NAME, TRACE_NAME, PAGE_NAME):
                (self.path / name).unlink(missing_ok=True)
            for name in PACK_NAMES:
                shutil.rmtree(self.path / name, ignore_errors=True)
        return new

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise UsageError(
                f"{self.path} holds another job: {'; '.join(changes)}.\n"
                "Give a new output folder, or the same data and settings. Only the length of a "
                "run may change."
            )

    def checkpoints(self) -> list[Path]:
        """List the checkpoints from the oldest to the newest."""
        paths = (self.path / "checkpoints").glob("step-*")
        pairs = ((_CHECKPOINT.fullmatch(path.name), path) for path in paths)
        return [path for _, path in sorted((int(match[1]), path) for match, path in pairs if match)]

    def outline(self) -> dict[str, Any] | None:
        """The state in the newest checkpoint that opens, with its tensors left in the file."""
        for path in reversed(self.checkpoints()):
            with contextlib.suppress(DataError):
                return read_outline(path)
        return None

    def latest(self, weights: Weights | None = None) -> dict[str, Any] | None:
        """Return the state in the newest undamaged checkpoint."""
        paths = self.checkpoints()
        for path in reversed(paths):
            try:
                return read_state(path, weights)
            except NewerFormatError:
                raise
            except DataError as error:
                if path == paths[0]:
                    raise DataError(
                        f"{error}\nTo start afresh, give a new output folder."
                    ) from None
                warn(f"{error} The checkpoint before it is used.")
        return None

    def best_score(self, weights: Weights | None = None) -> float:
        with contextlib.suppress(DataError):
            read_state(self.path / BEST_NAME, weights)  # A damaged file has no score to beat.
            return float(TensorFile(self.path / BEST_NAME).metadata["score"])
        return -math.inf

    def save_checkpoint(self, step: int, state: Mapping[str, Any], keep: int) -> None:
        write_state(path := self.path / f"checkpoints/step-{step:09d}.safetensors", state)
        self.save_weights(step, state)
        paths = self.checkpoints()
        with writing(path.parent):
            for old in paths[: max(paths.index(path) + 1 - keep, 0)]:
                old.unlink()

    def save_weights(self, step: int, state: Mapping[str, Any]) -> None:
        weights = dict(state["model"])
        for name, mean in state.get("average", {}).items():
            weights[name] = mean.to(weights[name].dtype)
        write_state(self.path / WEIGHTS_NAME, weights, step=str(step))

    def save_card(self, card: dict[str, Any], table: list[str]) -> None:
        """Save what using the model needs besides its weights. `FILES` are editable copies."""
        for name, text in zip(FILES, table, strict=False):
            write_bytes(self.path / "model" / name, text.encode())
        with contextlib.suppress(DataError, KeyError):  # A complete run does not find this again.
            card = card | {"outputs": read_card(self.path)["outputs"]}
        self._write_card(card | {"table": table})

    def note_outputs(self, outputs: str) -> None:
        """Add to the card what the loss took the model's outputs for, as training has shown."""
        if outputs and (card := read_card(self.path)).get("outputs") != outputs:
            self._write_card(card | {"outputs": outputs})

    def _write_card(self, card: dict[str, Any]) -> None:
        described = {"format": "forebay-model", "version": VERSION, **card}
        write_bytes(self.path / CARD_NAME, json.dumps(described, indent=1).encode())

    def _lines(self) -> list[str]:
        path = self.path / METRICS_NAME
        return path.read_text(errors="replace").splitlines() if path.exists() else []

    def start_log(self, step: int, tensorboard: bool) -> None:
        """Drop what a killed run logged after `step`, since those steps will be taken again."""
        kept = []
        for line in self._lines():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                if json.loads(line)["step"] <= step:
                    kept.append(line + "\n")
        write_bytes(self.path / METRICS_NAME, "".join(kept).encode())
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise UsageError("TensorBoard is not installed: pip install tensorboard") from None
            self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=step + 1)

    def log(self, event: str, step: int, elapsed: float, values: dict[str, float]) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        line = json.dumps({"event": event, "step": step, "elapsed": elapsed, **finite})
        with writing(path := self.path / METRICS_NAME), path.open("a") as file:
            file.write(line + "\n")
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(f"{event}/{name}", value, step)

    def save_report(self, trace: Trace) -> Report:
        logged = metrics_trace(self._lines())
        for name, points in logged.curves.items() if logged else ():
            trace.curves[name] = continued(points, trace.curves.get(name, []))
        return store_report(trace, self.path)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    names = [name for name in old | new if old.get(name) != new.get(name)]
    before, now = old.get("fingerprints", {}), new.get("fingerprints", {})
    allowed = {*_MAY_CHANGE}
    if len({(job.get("batch_size") or 0) * job.get("ranks", 1) for job in (old, new)}) == 1:
        allowed.add("batch_size")
    if WEIGHTS_FILE in before and WEIGHTS_FILE in now:  # The file may have moved.
        allowed.add("weights")
    return [
        f"{name} was {old.get(name)!r} and is {new.get(name)!r}"
        for name in names
        if name not in allowed
    ] + [f"there is a change in {name}" for name in differing(before, now)]
