"""Workers and executors join, leave, freeze and die in the middle of a job."""

import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest

from cluster_harness import PATIENCE, children_of, is_alive, until
from service_harness import Service, freeze, job_spec, send, small_job
from service_relay import Relay

TRANSPORTS = {"auto": "shared memory", "socket": "the socket"}


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path) as service:
        yield service


def add_workers(service, count, *args):
    names = [service.add_worker(*args, wait=False) for _ in range(count)]
    until(lambda: sum(worker["executors"] for worker in service.json("workers")) == count, "the executors")
    return names


def assert_never_restarted(service, job):
    assert sum(event.startswith("training from step") for event in service.events(job)) == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_killed_worker_costs_only_its_task_and_the_log_names_it(service, transport):
    victim, survivor = add_workers(service, 2, "--transport", transport)
    spec = job_spec()
    job = service.start(spec, executors=2)
    assert f"worker {victim} joined, over {TRANSPORTS[transport]}" in service.events(job)
    # With the other frozen as well, the round cannot end, so the victim comes to hold one of its tasks.
    freeze(service.executors_of(victim) + service.executors_of(survivor))
    service.workers[victim].kill()
    service.await_event(job, f"worker {victim} left at step ")
    send(service.executors_of(survivor), signal.SIGCONT)

    service.advance(job)
    assert [worker["name"] for worker in service.json("workers")] == [survivor]
    assert_never_restarted(service, job)
    service.assert_unharmed(job, spec)


def test_a_killed_executor_is_replaced_and_the_log_gives_the_cause(service):
    worker = service.add_worker()
    spec = job_spec()
    job = service.start(spec)
    send(service.executors_of(worker), signal.SIGKILL)
    service.await_event(job, f"the executor of worker {worker} was killed by SIGKILL")
    service.advance(job)
    assert any(re.fullmatch(rf"worker {worker} left at step \d+.*", event) for event in service.events(job))
    assert_never_restarted(service, job)
    service.assert_unharmed(job, spec)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_frozen_executors_task_goes_to_another_and_its_late_answer_spoils_nothing(service, transport):
    workers = add_workers(service, 2, "--transport", transport)
    spec = job_spec()
    job = service.start(spec, executors=2)
    # Each in turn, since a step may be given to one of them whole.
    for worker in workers:
        freeze(service.executors_of(worker))
        service.advance(job)
        send(service.executors_of(worker), signal.SIGCONT)
        service.advance(job)
    assert not any(" left " in event or " stopped " in event for event in service.events(job))
    service.assert_unharmed(job, spec)


def test_a_job_outlives_all_its_workers_and_takes_on_new_ones(service):
    first = service.add_worker()
    spec = job_spec()
    job = service.start(spec)
    reached = service.status(job)["step"]
    service.workers[first].kill()
    waiting = service.await_status(job, state="queued", reason="no worker has joined")
    assert waiting["step"] >= reached

    add_workers(service, 2)
    service.await_event(job, " joined, over ", 3)
    service.advance(job)
    assert any(event.startswith(f"training from step {waiting['step']} ") for event in service.events(job))
    service.assert_unharmed(job, spec)


def test_sigterm_and_drain_have_a_worker_leave_with_no_crash(service):
    terminated, drained, last = add_workers(service, 3)
    spec = job_spec()
    job = service.start(spec, executors=3)
    executors = service.executors_of(terminated) + service.executors_of(drained)
    service.workers[terminated].terminate()
    assert service.workers[terminated].wait(PATIENCE) == 0
    service.advance(job)
    service.mlctl("drain", drained)
    assert [worker["name"] for worker in service.json("workers")] == [last]
    assert service.workers[drained].wait(PATIENCE) == 0
    assert not any(map(is_alive, executors))

    # An executor that is told to end does so of itself, and its worker starts another.
    send(service.executors_of(last), signal.SIGTERM)
    service.await_event(job, f"worker {last} joined", 2)
    service.advance(job)
    assert not any("the executor of" in event for event in service.events(job))
    assert_never_restarted(service, job)
    service.assert_unharmed(job, spec)


def test_a_draining_worker_waits_for_the_task_in_hand_unless_told_twice(service):
    worker = service.add_worker()
    job = service.start(small_job())
    executors = service.executors_of(worker)
    freeze(executors)
    service.background("drain", "drain", worker)
    until(lambda: "draining" in service.log(worker), "the worker to drain")
    assert [(w["draining"], w["jobs"]) for w in service.json("workers")] == [(True, [job])]
    service.workers[worker].terminate()
    assert service.workers[worker].wait(PATIENCE) == 0
    until(lambda: not any(map(is_alive, executors)), "the executor to end")


def test_a_faster_worker_takes_more_tasks(service):
    sent = {"slow": 0, "fast": 0}

    def link(name, latency):
        def up(piece):
            sent[name] += len(piece)
            time.sleep(latency)
            return piece

        return Relay(service.address(), up=up)

    with link("slow", 0.05) as slow, link("fast", 0) as fast:
        for relay in (slow, fast):
            service.add_worker("--transport", "socket", "--coordinator", relay.address, wait=False)
        job = service.start(job_spec(micro_batch_size=4), executors=2)
        # Every task sends a gradient of the same size.
        service.advance(job, 20)
        sent.update(slow=0, fast=0)
        service.advance(job, 100)
        assert sent["fast"] > 3 * sent["slow"]


def test_a_worker_that_was_late_once_is_given_tasks_again(service):
    answers, flowing = [], threading.Event()
    flowing.set()

    def up(piece):
        flowing.wait()
        answers.append(len(piece))
        return piece

    with Relay(service.address(), up=up) as first, Relay(service.address()) as second:
        for relay in (first, second):
            service.add_worker("--transport", "socket", "--coordinator", relay.address, wait=False)
        job = service.start(job_spec(), executors=2)
        flowing.clear()
        service.advance(job, 200)
        flowing.set()
        # Each of its gradients has at least one tile, of 16 KiB.
        goal = sum(answers) + 100 * (16 << 10)
        until(lambda: sum(answers) > goal, "the late worker to answer more tasks")


def test_cancel_frees_the_slot_of_an_executor_that_hangs(service):
    worker = service.add_worker()
    hung = service.start(small_job())
    waiting = service.submit(small_job(3))
    (executor,) = service.executors_of(worker)
    freeze([executor])
    assert service.status(waiting)["state"] == "queued"
    assert service.saved_steps(hung) == []
    step = service.cancel(hung)
    assert service.saved_steps(hung) == [step]
    service.mlctl("wait", waiting)
    assert not is_alive(executor)


def test_nothing_outlives_a_killed_worker_or_coordinator(service):
    def segments(pid):
        return "memfd:mlctl" in Path(f"/proc/{pid}/maps").read_text()

    doomed, orphaned = add_workers(service, 2)
    job = service.start(job_spec(), executors=2)
    executors = {worker: service.executors_of(worker)[0] for worker in (doomed, orphaned)}
    # Memory that has no name goes with the last process that maps it.
    for pid in (service.coordinator.pid, *executors.values()):
        assert segments(pid)
        assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()

    freeze([executors[doomed]])
    service.workers[doomed].kill()
    until(lambda: not is_alive(executors[doomed]), "a frozen executor to end with its worker")
    service.advance(job)
    freeze([executors[orphaned]])
    service.stop_coordinator()
    until(lambda: not is_alive(executors[orphaned]), "a frozen executor to end with its coordinator")
    assert not any(map(segments, [service.workers[orphaned].pid, *service.executors_of(orphaned)]))


def test_the_coordinator_keeps_no_segment_of_a_job_that_has_ended(service):
    service.add_worker()
    service.cancel(service.start(job_spec(checkpoint={"every_steps": 5})))
    maps = Path(f"/proc/{service.coordinator.pid}/maps")
    until(lambda: "memfd:mlctl" not in maps.read_text(), "the segments to be freed")


def test_a_worker_offers_only_the_cores_that_it_may_use(service):
    core = min(os.sched_getaffinity(0))
    service.spawn("pinned", "taskset", "--cpu-list", core, "mlctl-worker", "--config", service.state / "worker.yaml")
    (worker,) = until(lambda: service.json("workers"), "the worker")
    assert (worker["slots"], worker["threads"]) == (1, 1)


def test_a_worker_that_cannot_load_the_job_does_not_fail_it_while_another_is_at_work(service):
    healthy = service.add_worker()
    job = service.start(job_spec())
    freeze(service.executors_of(healthy))
    # A file stands where its cache would be.
    (service.folder / "no-folder").touch()
    options = ["--name", "sick", "--slots", 1, "--transport", "socket", "--cache-dir", service.folder / "no-folder"]
    sick = service.spawn("sick", "mlctl-worker", "--config", service.state / "worker.yaml", *options)
    executors = set()
    until(lambda: executors.update(children_of(sick.pid)) or len(executors) > 7, "more faults than a job may have")
    send(service.executors_of(healthy), signal.SIGCONT)
    service.advance(job)
    assert sum("worker sick could not load the job" in event for event in service.events(job)) == 1
