"""Cancel, resume and forks give the bits of a run that was never interrupted."""

import signal

import pytest

from service_harness import STEPS_PER_EPOCH, STRATEGIES, Service, assert_same_run, job_spec, small_job, untimed


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cancel_saves_the_last_step_and_resume_goes_on_with_other_slots(service, strategy):
    spec = small_job(strategy=STRATEGIES[strategy])
    job = service.start(spec)
    reached = service.status(job)["step"]
    step = service.cancel(job)
    assert step >= reached
    assert service.saved_steps(job) == [step]
    assert service.json("workers")[0]["jobs"] == []

    service.mlctl("resume", job, "--set", f"steps={step + 10}", "--set", "slots={min: 2, max: 2}")
    result, expected = service.finish(job), service.undisturbed(spec, step + 10)
    assert_same_run(result, expected)
    assert result.summary["rounds"] == expected.summary["rounds"]
    assert any(event.startswith(f"training from step {step} ") for event in service.events(job))


def test_resuming_within_an_epoch_and_at_each_side_of_its_edge_changes_nothing(service):
    stops = [STEPS_PER_EPOCH - 1, STEPS_PER_EPOCH, STEPS_PER_EPOCH + 1, 2 * STEPS_PER_EPOCH]
    job = service.submit(small_job(stops[0]), "--wait")
    for stop in stops[1:]:
        service.mlctl("resume", job, "--set", f"steps={stop}", "--wait")
        assert service.status(job)["step"] == stop
    service.mlctl("resume", job, "--set", "epochs=3")
    assert_same_run(service.finish(job), service.undisturbed(small_job(), 3 * STEPS_PER_EPOCH))


def test_extending_a_job_holds_its_schedule_at_the_final_rate(service):
    job = service.submit(small_job(4, schedule={"type": "cosine", "final_lr": 0.001}), "--wait")
    service.mlctl("resume", job, "--set", "steps=7")
    assert [line["lr"] for line in service.finish(job).steps[4:]] == pytest.approx([0.001] * 3)


def test_resume_applies_and_logs_the_changes_that_it_allows(service):
    job = service.submit(small_job(2, schedule={"type": "constant"}), "--wait")
    service.mlctl("resume", job, "--set", "steps=4", "--set", "optimizer.lr=0.5", "--set", "name=renamed")
    result = service.finish("renamed")
    assert [line["lr"] for line in result.steps] == [0.01, 0.01, 0.5, 0.5]
    assert (result.summary["id"], result.spec["optimizer"]["lr"]) == (job, 0.5)
    (change,) = (event for event in service.events(job) if event.startswith("resumed"))
    assert all(word in change for word in ("lr", "0.01", "0.5", "steps", "renamed")), change


def test_resume_refuses_changes_that_the_checkpoint_depends_on(service):
    job = service.submit(small_job(4), "--wait")
    before = service.status(job)
    changes = ["seed=1", "global_batch_size=8", "optimizer.type=sgd", "optimizer={type: adam}", "data.shuffle=false"]
    for change in [*changes, "micro_batch_size=4", "strategy.type=speculative", "threads=2"]:
        refusal = service.mlctl("resume", job, "--set", "steps=8", "--set", change, ok=False)
        assert "cannot change" in refusal.stderr
        assert "--from" in refusal.stderr
    assert "has taken 4 steps" in service.mlctl("resume", job, "--set", "steps=3", ok=False).stderr
    assert service.status(job) == before


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_fork_ends_on_the_bytes_of_its_parent(service, strategy):
    spec = small_job(30, strategy=STRATEGIES[strategy], checkpoint={"keep_every_steps": 10})
    parent = service.submit(spec, "--wait")
    step = service.saved_steps(parent)[0]
    assert step < 20
    fork = service.submit(spec, "--from", f"{parent}@{step}")
    assert_same_run(service.finish(fork), service.fetch(parent))
    assert any(event.startswith(f"training from step {step} ") for event in service.events(fork))


def test_a_fork_may_change_the_strategy_and_the_batch_but_not_the_optimizers_state(service):
    parent = service.submit(small_job(6), "--wait")
    before = service.fetch(parent)
    fork = service.train(small_job(12, strategy=STRATEGIES["speculative"], global_batch_size=8), "--from", parent)
    assert (fork.steps[:6], len(fork.steps)) == (before.steps, 12)
    assert service.fetch(parent).bytes == before.bytes

    def refusal(spec, source=parent):
        return service.mlctl("submit", service.job_file(spec), "--from", source, ok=False).stderr

    folders = set((service.state / "jobs").iterdir())
    assert "optimizers keep different state" in refusal(small_job(12, optimizer={"type": "sgd"}))
    assert "it is at step 6" in refusal(small_job(6))
    assert "step 5 is not saved" in refusal(small_job(12), f"{parent}@5")
    assert set((service.state / "jobs").iterdir()) == folders


def test_a_cancel_during_a_validation_within_a_round_loses_no_validation(service):
    # Every round is accepted whole, and validations take most of the time, so most cancels land in one.
    strategy = {"type": "speculative", "rule": "adaptive_threshold", "window": 32, "threshold": 1e9, "ema_decay": 1}
    spec = small_job(strategy=strategy, validation={"every_steps": 1})
    job = service.start(spec)
    steps = service.cancel(job) + 40
    service.mlctl("resume", job, "--set", f"steps={steps}")
    validations = service.finish(job).validations
    assert [line["step"] for line in validations] == list(range(1, steps + 1))
    assert untimed(validations) == untimed(service.undisturbed(spec, steps).validations)


def test_the_micro_batch_size_chosen_at_the_start_outlives_the_cluster_it_was_chosen_for(tmp_path):
    spec = job_spec(4)
    del spec["micro_batch_size"]
    with Service(tmp_path) as service:
        pair = service.add_worker(slots=2)
        job = service.submit(spec, "--wait")
        service.mlctl("drain", pair)
        service.stop_coordinator(signal.SIGKILL)
        service.start_coordinator()
        service.add_worker(wait=False)
        service.mlctl("resume", job, "--set", "steps=8")
        result = service.finish(job)
        assert result.spec["micro_batch_size"] == 8
        assert_same_run(result, service.undisturbed(job_spec(), 8))


def test_every_job_of_a_sweep_forks_a_running_job_at_one_step(service):
    parent = service.start(small_job())
    command = ("submit", service.job_file(small_job(slots={"min": 9})), "--from", parent, "--sweep", "priority=1,2,3")
    steps = [service.status(fork)["step"] for fork in service.mlctl(*command).stdout.split()]
    assert steps == [steps[0]] * 3 and steps[0] > 0


def test_a_malformed_override_is_refused_and_harms_nothing(service):
    job = service.submit(small_job(2), "--wait")
    assert "stray comma" in service.mlctl("resume", job, "--set", "validation.at_steps=[1],[2]", ok=False).stderr
    assert service.status(job)["state"] == "succeeded"
