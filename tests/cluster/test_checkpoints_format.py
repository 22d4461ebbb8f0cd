"""A state folder of format version 1 must open in every later release.

service_format_1/ is such a folder as a crash leaves it, less its secrets: a job of each strategy that has saved a
step and logged two more. Never write it again. A new format gets a new folder beside it.
"""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from cluster_harness import HERE
from service_harness import Service

STORED = HERE / "service_format_1"
STEPS, SAVED_STEP = 12, 5


def learning_rate(step):
    if step < 2:
        return 0.02 * (step + 1) / 2
    return 0.002 + (0.02 - 0.002) * (1 + math.cos(math.pi * (step - 2) / (STEPS - 2))) / 2


def train_in_pytorch():
    """Returns the weights and each step's loss. The speculative job has a threshold of zero, and so is exact."""
    data, package = (load_file(blob) for blob in sorted((STORED / "blobs").iterdir(), key=lambda b: b.stat().st_size))
    first = [nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Identity()]
    model = nn.ModuleDict({"layers": nn.Sequential(*first, nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))})
    model.load_state_dict({key: package[key] for key in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    batches = list(zip(data["x"].split(8), data["y"].split(8), strict=True))
    losses = []
    for step in range(STEPS):
        x, y = batches[step % len(batches)]
        optimizer.param_groups[0]["lr"] = learning_rate(step)
        optimizer.zero_grad()
        loss = F.cross_entropy(model["layers"](x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


def test_jobs_stored_in_format_1_go_on_to_the_weights_of_plain_pytorch(tmp_path):
    shutil.copytree(STORED, tmp_path / "state")
    with Service(tmp_path) as service:
        service.add_worker(slots=2, wait=False)
        weights, losses = train_in_pytorch()
        for job in ("data_parallel", "speculative"):
            result = service.finish(job)
            assert any(event.startswith(f"training from step {SAVED_STEP} ") for event in service.events(job))
            assert [line["loss"] for line in result.steps] == pytest.approx(losses, rel=1e-5)
            torch.testing.assert_close(load_file(result.weights_file), dict(weights))
