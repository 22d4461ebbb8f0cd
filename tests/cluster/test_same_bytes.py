"""A job's result does not depend on where it ran, or on how its model and data were given."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

from cluster_harness import Cluster, write_job
from training_reference import call, job, source

# Five micro-batches a step, and two in an epoch's last.
NOISY = job("Noisy", shuffle=True, global_batch_size=23, micro_batch_size=5, optimizer={"lr": 3e-3, "clip_norm": 0.5})
STRATEGIES = [{"type": "data_parallel"}, {"type": "speculative", "window": 3}]


def outcome(result):
    lines = [{name: value for name, value in line.items() if name != "time"} for line in result.steps]
    return result.bytes, result.summary["rounds"], lines


def train_on(cluster, slots):
    """Returns the outcome under each strategy, and the transports that the executors used."""
    jobs = [cluster.submit(NOISY | {"strategy": s, "slots": {"min": slots, "max": slots}}) for s in STRATEGIES]
    outcomes = [outcome(cluster.finish(submitted)) for submitted in jobs]
    events = [event for submitted in jobs for event in cluster.events(submitted)]
    return outcomes, {event.partition(" joined, over ")[2] for event in events if " joined, over " in event}


def test_one_two_and_three_workers_give_the_same_bytes_by_either_transport(training_cluster, tmp_path):
    expected, transports = train_on(training_cluster, 2)
    assert transports == {"shared memory"}
    (sequential, _, lines), (speculative, rounds, _) = expected
    assert sequential != speculative and 17 < rounds < 50
    assert any(line["grad_norm"] > 0.5 for line in lines)

    with Cluster(tmp_path) as cluster:
        cluster.add_worker("--transport", "socket")
        assert train_on(cluster, 1) == (expected, {"the socket"})
        cluster.add_worker()
        cluster.add_worker()
        assert train_on(cluster, 3) == (expected, {"the socket", "shared memory"})


def test_validation_within_a_round_does_not_change_the_result(training_cluster):
    plain = job("Noisy", strategy=STRATEGIES[1])
    validated = job("Noisy", strategy=STRATEGIES[1], val=source("points", rows=33), validation={"every_steps": 7})
    jobs = [training_cluster.submit(plain), training_cluster.submit(validated)]
    without, with_validation = map(training_cluster.finish, jobs)
    assert [line["step"] for line in with_validation.validations] == [*range(7, 50, 7), 50]
    assert outcome(with_validation) == outcome(without)


@pytest.fixture(scope="module")
def from_python(training_cluster):
    """Leaves the micro-batch size to the cluster."""
    return training_cluster.train(job(shuffle=True, slots={"min": 2}, schedule={"type": "cosine"}))


def test_the_resolved_job_gives_the_same_bytes_on_fewer_slots(training_cluster, from_python):
    assert from_python.spec["micro_batch_size"] == 8
    again = training_cluster.train(from_python.folder / "job.yaml", "--set", "slots={min: 1, max: 1}")
    assert again.bytes == from_python.bytes


@pytest.mark.parametrize(
    "tensors",
    ["data.safetensors", ["x.npy", "y.npy"], {"y": "y.npy", "x": "fortran.npy"}],
    ids=["safetensors", "npy_by_position", "fortran_npy_by_name"],
)
def test_a_package_and_tensor_files_need_no_python(training_cluster, from_python, smooth_package, tmp_path, tensors):
    x, y = call(source("points")).tensors
    save_file({"x": x, "y": y}, tmp_path / "data.safetensors")
    for name, array in {"x": x.numpy(), "y": y.numpy(), "fortran": np.asfortranarray(x.numpy())}.items():
        np.save(tmp_path / f"{name}.npy", array)
    files = {"model": {"package": str(smooth_package)}, "data": {"train": {"tensors": tensors}}}
    path = write_job(tmp_path / "job.yaml", from_python.spec | files | {"slots": {"max": 1}})
    no_python = {"PATH": Path(shutil.which("mlctl")).resolve().parent, "MLCTL_PYTHON": ""}
    assert not shutil.which("python3", path=no_python["PATH"])
    submitted = training_cluster.mlctl("submit", path, env=no_python).stdout.strip()
    assert training_cluster.finish(submitted).bytes == from_python.bytes
