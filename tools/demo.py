"""Trains a CNN on Fashion-MNIST with two local workers, tests it in PyTorch, then runs a speculative job."""

import argparse
import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file
from torch.utils.data import DataLoader

CONFIG = Path("configs/fashion-cnn")
RESULT = Path("results/fashion-cnn")
SPECULATIVE_RESULT = Path("results/fashion-cnn-speculative")
REQUIRED_ACCURACY = 0.90


def train(job: Path, result: Path) -> dict[str, Any]:
    """Runs a job with its progress on the terminal, and returns its summary."""
    command = ["mlctl", "run", str(job), "--workers", "2", "--output", str(result), "--overwrite"]
    print(f"\n$ {shlex.join(command)}", flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)
    summary: dict[str, Any] = json.loads((result / "summary.json").read_text(encoding="utf-8"))
    return summary


def measure_accuracy(model: torch.nn.Module, data: torch.utils.data.TensorDataset) -> float:
    model.eval()
    with torch.no_grad():
        correct = sum(float(model(x, y)["accuracy"]) * len(y) for x, y in DataLoader(data, batch_size=250))
    return correct / len(data)


def main() -> None:
    argparse.ArgumentParser(prog="./dev demo", description=__doc__).parse_args()
    definitions = runpy.run_path(str(CONFIG / "model.py"))
    print("Data: Fashion-MNIST, by Zalando Research (MIT licence)", flush=True)
    test_data = definitions["fashion"]("test")

    job = CONFIG / "job.yaml"
    summary = train(job, RESULT)
    model = definitions["build"](**yaml.safe_load(job.read_text(encoding="utf-8"))["model"]["args"])
    weights = RESULT / "model.safetensors"
    model.load_state_dict(load_file(weights), strict=True)
    accuracy = measure_accuracy(model, test_data)
    print(f"\nTrained {summary['steps']} steps in {summary['train_seconds']:.0f} s.")
    print(f"Test accuracy of {weights}, measured in PyTorch on {len(test_data)} images: {accuracy:.2%}")
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"demo: the test accuracy should be at least {REQUIRED_ACCURACY:.0%}")

    summary = train(CONFIG / "speculative.yaml", SPECULATIVE_RESULT)
    steps, rounds = summary["steps"], summary["rounds"]
    print(
        f"\nThe speculative job took {steps} steps in {rounds} rounds: {steps / rounds:.2f} steps a round, "
        f"for {summary['gradient_evaluations']} gradient evaluations."
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
