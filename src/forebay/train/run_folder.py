"""The folder that a run writes: its job, its metrics, its model and its report."""

import json
import math
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import yaml

from forebay._system.atomic import write_bytes, writing
from forebay._system.terminal import some
from forebay.data.destination import contents
from forebay.diagnosis.report import Report
from forebay.diagnosis.stored import METRICS_NAME, PAGE_NAME, metrics_trace, store_trace
from forebay.diagnosis.trace import Trace
from forebay.errors import UsageError

VERSION = 1


def check_unused(path: Path) -> None:
    if path.exists() and (held := contents(path) if path.is_dir() else [path.name]):
        raise UsageError(f"{path} holds {some(held)} already. Give a new or empty output folder.")


class RunFolder:
    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        self.path = path
        check_unused(path)
        with writing(path):
            (path / "model").mkdir(parents=True)
        described = yaml.safe_dump(
            {"format": "forebay-job", "version": VERSION, **job}, sort_keys=False
        )
        write_bytes(path / "job.yaml", described.encode())
        self._started = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def log(self, event: str, step: int, values: dict[str, float]) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        line = json.dumps({"event": event, "step": step, "elapsed": self.elapsed, **finite})
        with writing(path := self.path / METRICS_NAME), path.open("a") as file:
            file.write(line + "\n")

    def save_model(self, model: torch.nn.Module, step: int) -> None:
        started = time.perf_counter()
        # Copies, since safetensors refuses tensors that share memory, as tied weights do.
        weights = {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in model.state_dict().items()
        }
        metadata = {"format": "pt", "forebay_version": str(VERSION)}
        write_bytes(
            self.path / "model/model.safetensors", safetensors.torch.save(weights, metadata)
        )
        self.log("checkpoint", step, {"seconds": time.perf_counter() - started})

    def save_report(self, trace: Trace) -> Report:
        logged = metrics_trace((self.path / METRICS_NAME).read_text().splitlines())
        trace.source, trace.curves = self.path.resolve().name, logged.curves if logged else {}
        store_trace(trace, self.path)
        (report := Report(trace)).save(self.path / PAGE_NAME)
        return report
