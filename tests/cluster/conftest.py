import pytest
import torch

from cluster_harness import Cluster, mlctl, write_job
from service_harness import Service
from training_reference import job


@pytest.fixture(scope="session")
def training_cluster(tmp_path_factory):
    """Two workers, for tests that only submit jobs and leave none running."""
    # As in the executors, so that the references add up in the same order.
    torch.set_num_threads(1)
    with Cluster(tmp_path_factory.mktemp("training")) as cluster:
        cluster.add_worker()
        cluster.add_worker()
        yield cluster


@pytest.fixture(scope="session")
def smooth_package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    mlctl("package", write_job(folder / "job.yaml", job()), "--output", folder / "net.pt2")
    return folder / "net.pt2"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as service:
        service.add_worker(slots=2)
        yield service


@pytest.fixture
def service(shared):
    """A worker of two slots, with no job running. Tests that harm a cluster define one of their own."""
    yield shared
    shared.cancel_all()
