import pytest
import torch

from cluster_harness import Cluster, mlctl, write_job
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
