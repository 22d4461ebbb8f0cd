"""Which jobs get slots, and what the others are told."""

from service_harness import WIDE_MODEL, Service, job_spec, small_job


def test_a_full_queue_refuses_jobs_until_one_ends(tmp_path):
    with Service(tmp_path, "--max-jobs", 2) as service:
        first, _ = (service.submit(small_job()) for _ in range(2))
        assert "queue is full" in service.mlctl("submit", service.job_file(small_job()), ok=False).stderr
        service.cancel(first)
        service.submit(small_job())
        assert "queue is full" in service.mlctl("resume", first, ok=False).stderr


def test_a_burst_of_submits_fills_the_queue_exactly(tmp_path):
    with Service(tmp_path, "--max-jobs", 25) as service:
        path = service.job_file(small_job())
        service.mlctl("check", path)
        sweep = "priority=" + ",".join(map(str, range(10)))
        for client in [service.background(f"client{i}", "submit", path, "--sweep", sweep) for i in range(4)]:
            client.wait()
        acknowledged = [job for i in range(4) for job in service.log(f"client{i}").split()]
        assert len(acknowledged) == 25
        assert sorted(acknowledged) == sorted(job["id"] for job in service.json("list"))


def test_a_job_too_large_for_the_coordinators_memory_is_refused_at_submit(tmp_path):
    with Service(tmp_path, "--memory", "50MB") as service:
        refusal = service.mlctl("submit", service.job_file(small_job(model=WIDE_MODEL)), ok=False)
        assert "the coordinator's memory, which has 0.05 GB" in refusal.stderr
        assert service.json("list") == []
        service.submit(small_job())


def test_jobs_that_fit_the_memory_only_one_at_a_time_take_turns(tmp_path):
    with Service(tmp_path, "--memory", "300MB") as service:
        service.add_worker(slots=2)
        first, second = service.submit(small_job(model=WIDE_MODEL)), service.submit(small_job(1, model=WIDE_MODEL))
        assert "memory" in service.await_status(second, state="queued")["reason"]
        service.cancel(first)
        service.mlctl("wait", second)


def test_a_job_waits_for_all_of_its_least_slots_and_says_so(tmp_path):
    with Service(tmp_path) as service:
        job = service.submit(job_spec(5, slots={"min": 2}))
        assert service.status(job)["reason"] == "no worker has joined"
        service.add_worker()
        assert service.status(job).items() >= {"state": "queued", "step": 0, "slots": 0}.items()
        assert service.status(job)["reason"] == "slots.min is 2, and the cluster has 1 slot"
        service.add_worker(wait=False)
        service.mlctl("wait", job)


def test_jobs_share_the_slots_and_take_them_back(service):
    first = service.submit(job_spec())
    service.await_status(first, slots=2)
    second = service.start(job_spec())
    service.advance(first)
    assert [service.status(job)["slots"] for job in (first, second)] == [1, 1]
    assert sorted(service.json("workers")[0]["jobs"]) == sorted([first, second])
    service.cancel(second)
    assert service.status(first)["slots"] == 2


def test_two_jobs_that_each_need_every_slot_run_in_turn(service):
    first = service.submit(job_spec(slots={"min": 2}))
    second = service.submit(job_spec(5, slots={"min": 2}))
    third = service.submit(small_job(5))
    assert service.status(second)["reason"] == "it needs 2 slots, and jobs ahead of it hold 2 of 2"
    assert service.status(third)["reason"] == f"job {second} is ahead in the queue"
    service.cancel(first)
    service.mlctl("wait", third)
    assert service.status(second)["state"] == "succeeded"


def test_a_job_that_could_never_start_holds_up_no_other(service):
    greedy = service.submit(job_spec(slots={"min": 3}, priority=9))
    service.mlctl("wait", service.submit(small_job(3)))
    assert service.status(greedy)["state"] == "queued"


def test_a_job_that_leaves_slots_idle_says_how_it_could_use_them(service):
    capped = service.submit(small_job())
    assert "raise slots.max" in service.status(capped)["reason"]
    service.cancel(capped)
    assert "smaller micro_batch_size" in service.status(service.submit(job_spec(micro_batch_size=16)))["reason"]


def test_higher_priority_preempts_through_a_checkpoint_and_changes_nothing(service):
    spec = job_spec()
    low = service.start(spec)
    reached = service.status(low)["step"]
    high = service.submit(job_spec(priority=1, slots={"min": 2}))
    paused = service.await_status(low, state="queued")
    assert "jobs ahead of it hold 2 of 2" in paused["reason"]
    assert service.saved_steps(low) == [paused["step"]]
    assert paused["step"] >= reached
    assert service.status(high)["state"] == "running"

    service.cancel(high)
    service.advance(low)
    assert any(event.startswith(f"training from step {paused['step']} ") for event in service.events(low))
    service.assert_unharmed(low, spec)
