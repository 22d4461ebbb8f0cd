"""Trains the quality benchmark's runs on a local cluster, and keeps their figures so that none is trained twice."""

import contextlib
import dataclasses
import hashlib
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

import real_data
from quality_tasks import TASKS, Task
from service import HERE, scratch_folder

# isort: split
from cluster_harness import Result, mlctl, write_job
from service_harness import Service

SLOTS = 2
CURVE_POINTS = 50
PROGRAMS = ("mlctl", "mlctl-coordinator", "mlctl-worker", "mlctl-executor")
TASK_SOURCES = (HERE / "quality_tasks.py", HERE / "workloads.py", HERE / "real_data.py", real_data.FASHION_EXAMPLE)


@dataclass(frozen=True)
class Arm:
    """A way to train. With no window, the guarded rule chooses its own."""

    rule: str
    window: int | None = None

    def __str__(self) -> str:
        return self.rule if self.window is None else f"{self.rule}-{self.window}"

    def strategy(self) -> dict[str, object]:
        if self.rule == "sequential":
            return {"type": "data_parallel"}
        rule = {"rule": "adaptive_threshold"} if self.rule == "published" else {}
        return {"type": "speculative"} | rule | ({"window": self.window} if self.window else {})


SEQUENTIAL = Arm("sequential")


@dataclass(frozen=True)
class Run:
    task: str
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.task} {self.arm} seed {self.seed}"

    def job(self) -> dict[str, object]:
        """All but the model and the data."""
        fields = {"seed": self.seed, "strategy": self.arm.strategy(), "threads": 1, "slots": {"max": 1}}
        return TASKS[self.task].training() | fields | {"checkpoint": {"every": "1h"}}


@dataclass(frozen=True)
class Figures:
    """What a run came to. One that diverged has an infinite loss, and counts what it did until then."""

    steps: int
    rounds: int
    gradients: int
    val_loss: float
    # For equal stretches of steps: the rounds taken by its end, and its mean training loss.
    curve: list[tuple[int, float]]


def digest(files: Iterable[Path]) -> str:
    parts = [torch.__version__.encode(), *(hashlib.sha256(file.read_bytes()).digest() for file in files)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def program_files() -> list[Path]:
    """Those of the mlctl on PATH, with its exporter."""
    client = shutil.which("mlctl") or sys.exit("bench: mlctl is not on PATH. Run this through ./dev bench.")
    root = Path(client).resolve().parents[1]
    return [*(root / "bin" / name for name in PROGRAMS), *sorted((root / "lib/mlctl/mlctl_export").glob("*.py"))]


def packed_job(name: str, task: Task, source: Path) -> dict[str, object]:
    """The model and data of a task that `source` defines. The data is packed once, for all seeds and runs."""
    folder = real_data.CACHE / "data" / f"{name}-{digest([*TASK_SOURCES, source])}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        for outdated in folder.parent.glob(f"{name}-*"):
            shutil.rmtree(outdated)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (packed := Path(scratch, "packed")).mkdir()
            for split, columns in zip(("train", "val"), task.data(), strict=True):
                save_file(
                    {key: column.contiguous() for key, column in columns.items()}, packed / f"{split}.safetensors"
                )
            packed.rename(folder)
    data = {split: {"tensors": str(folder / f"{split}.safetensors")} for split in ("train", "val")}
    model = {"python": f"{source}:{task.build.__name__}", "args": task.arguments()}
    return {"model": model, "data": data | {"drop_last": True}}


def loss_curve(result: Result, arm: Arm) -> list[tuple[int, float]]:
    stretch = math.ceil(len(result.steps) / CURVE_POINTS)
    stretches = (result.steps[start : start + stretch] for start in range(0, len(result.steps), stretch))
    counter = "step" if arm == SEQUENTIAL else "round"
    return [(lines[-1][counter] + 1, statistics.fmean(line["loss"] for line in lines)) for lines in stretches]


class Trainer(contextlib.ExitStack):
    """Starts its cluster when a run first needs one, and stops it on exit."""

    def __init__(self) -> None:
        super().__init__()
        # This file is among them, since it decides what a figure is.
        self._inputs = [*program_files(), *TASK_SOURCES, Path(__file__)]
        self._version = digest(self._inputs)
        self._service: Service | None = None
        self._packaged: dict[tuple[str, int], dict[str, object]] = {}

    def figures(self, runs: list[Run]) -> dict[Run, Figures]:
        """Trains those runs whose figures are not kept yet."""
        if missing := [run for run in runs if not self._file(run).exists()]:
            print(f"{len(missing)} of {len(runs)} runs to train", file=sys.stderr)
            self._train(missing)
        return {run: Figures(**json.loads(self._file(run).read_text(encoding="utf-8"))) for run in runs}

    def _file(self, run: Run) -> Path:
        job = hashlib.sha256(json.dumps(run.job(), sort_keys=True).encode()).hexdigest()[:16]
        return real_data.CACHE / "quality" / self._version / f"{run.task}-{run.arm}-{run.seed}-{job}.json"

    def _cluster(self) -> Service:
        if not self._service:
            self._service = self.enter_context(Service(self.enter_context(scratch_folder())))
            self._service.add_worker(slots=SLOTS)
        return self._service

    def _train(self, runs: list[Run]) -> None:
        service = self._cluster()
        waiting, done = runs[::-1], 0
        running: dict[subprocess.Popen[str], tuple[Run, str]] = {}
        while waiting or running:
            for waiter in [waiter for waiter in running if waiter.poll() is not None]:
                run, job = running.pop(waiter)
                self._keep(run, self._collect(run, job))
                done += 1
                print(f"{done}/{len(runs)} {run}", file=sys.stderr)
            if waiting and len(running) < SLOTS:
                run = waiting.pop()
                job = service.submit(self._package(run) | run.job())
                running[service.background("wait", "wait", job)] = run, job
                continue
            # `mlctl wait` would wait for ever for these to come back.
            for name, process in {"coordinator": service.coordinator, **service.workers}.items():
                if process.poll() is not None:
                    sys.exit(f"{service.log(name)}bench: {name} exited with {process.returncode}")
            time.sleep(0.05)

    def _package(self, run: Run) -> dict[str, object]:
        """The model and data of a run. All the arms of a task and seed start from one export."""
        if (run.task, run.seed) not in self._packaged:
            folder, task = self._cluster().folder, TASKS[run.task]
            spec = packed_job(run.task, task, HERE / "quality_tasks.py")
            job = write_job(folder / "export.yaml", spec | task.training() | {"seed": run.seed})
            mlctl("package", job, "--output", package := folder / f"{run.task}-{run.seed}.pt2")
            self._packaged[run.task, run.seed] = spec | {"model": {"package": str(package)}}
        return self._packaged[run.task, run.seed]

    def _collect(self, run: Run, job: str) -> Figures:
        """Deletes the job."""
        service = self._cluster()
        status = service.status(job)
        diverged = status["state"] == "failed" and re.search("NaN|infinite", status["reason"])
        if status["state"] != "succeeded" and not diverged:
            sys.exit(f"bench: {run} is {status['state']}: {status['reason']}")
        result = service.fetch(job)
        service.mlctl("delete", job)
        shutil.rmtree(result.folder)
        counts = [result.summary[name] for name in ("steps", "rounds", "gradient_evaluations")]
        if diverged or result.summary["val_loss"] is None:
            return Figures(*counts, math.inf, [])
        return Figures(*counts, result.summary["val_loss"], loss_curve(result, run.arm))

    def _keep(self, run: Run, figures: Figures) -> None:
        # Each job starts mlctl and an executor afresh, so a build meanwhile would mix two versions under one name.
        if digest(self._inputs) != self._version:
            sys.exit("bench: the programs or the tasks changed while it ran. Run it again.")
        file = self._file(run)
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(dataclasses.asdict(figures)), encoding="utf-8")
        partial.replace(file)
