"""Faults of every kind, one after another. `./dev bench chaos` runs many more."""

import pytest

from service_chaos import FAULTS, Chaos
from service_harness import STRATEGIES, Service


@pytest.mark.parametrize(("seed", "strategy"), list(enumerate(STRATEGIES)))
def test_a_job_ends_on_the_bytes_of_an_undisturbed_run(tmp_path, seed, strategy):
    with Service(tmp_path) as service:
        chaos = Chaos(service, STRATEGIES[strategy], seed)
        chaos.run(len(FAULTS))
    assert set(chaos.fired) == set(FAULTS)
