"""The default rule of the speculative strategy holds the loss, gives reproducible bits and says what it did."""

import json
import re
from collections import Counter
from statistics import mean

import pytest
from safetensors import safe_open
from safetensors.torch import load_file

from service_harness import assert_same_run, small_job, untimed
from training_reference import job, source

STEPS = 300
SAVE_EVERY, VALIDATE_EVERY = 3, 7
REPORTED = {"wasted_gradients", "estimated_error"}


def speculative(**options):
    return {"strategy": {"type": "speculative"} | options}


def momentum(lr):
    return {"type": "sgd", "lr": lr, "momentum": 0.9}


def student(optimizer, schedule="constant", **fields):
    val = source("labelled", "student.py", split=1, rows=1024)
    spec = job("Student", "labelled", file="student.py", val=val, shuffle=True, steps=STEPS, optimizer=optimizer)
    late = {"at_steps": list(range(STEPS - 90, STEPS, 10))}
    batch = {"global_batch_size": 64, "micro_batch_size": 64}
    return spec | batch | {"schedule": {"type": schedule}, "validation": late} | fields


def late_loss(result):
    """A mean, since at a constant rate the loss wanders from step to step."""
    return mean(line["val_loss"] for line in result.validations)


def steps_of_each_round(result):
    return list(Counter(line["round"] for line in result.steps).values())


def speculation_at(service, submitted, step):
    with safe_open(service.checkpoint_file(submitted, step), "pt") as checkpoint:
        return json.loads(checkpoint.metadata()["progress"])["speculation"]


@pytest.mark.parametrize("model", ["Noisy", "Centred"])
def test_a_tolerance_of_zero_or_next_to_it_gives_the_bytes_of_data_parallel(service, model):
    spec = job(model, shuffle=True, micro_batch_size=6, optimizer={"lr": 3e-3, "clip_norm": 0.6})
    sequential = service.train(spec)
    zero, tiny = (service.train(spec | speculative(window=7, tolerance=tolerance)) for tolerance in (0, 1e-30))
    assert zero.bytes == sequential.bytes
    assert zero.summary["gradient_evaluations"] == spec["steps"], "no guess is worth evaluating"
    assert tiny.bytes == sequential.bytes
    assert tiny.summary["wasted_gradients"] > spec["steps"]


def test_the_guard_holds_the_loss_at_a_window_where_unguarded_rules_lose_it(service):
    spec = student(momentum(0.2), "cosine")
    sequential = late_loss(service.train(spec))
    guarded = service.train(spec | speculative(window=31))
    assert late_loss(guarded) == pytest.approx(sequential, rel=0.02)
    assert guarded.summary["steps_per_round"] > 3
    for unguarded in ({"rule": "adaptive_threshold"}, {"tolerance": 1e9}):
        assert late_loss(service.train(spec | speculative(window=31, **unguarded))) > 1.2 * sequential, unguarded


OPTIMIZERS = {
    "sgd": ({"type": "sgd", "lr": 2}, "cosine"),
    "nesterov": (momentum(0.1) | {"nesterov": True}, "constant"),
    "amsgrad": ({"type": "adam", "lr": 0.02, "amsgrad": True}, "constant"),
    "adamw": ({"type": "adamw", "lr": 0.05}, "cosine"),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_loss_holds_and_guesses_are_accepted_under_each_optimizer_with_clipping(service, name):
    optimizer, schedule = OPTIMIZERS[name]
    spec = student(optimizer | {"clip_norm": 0.5}, schedule)
    sequential, guarded = service.train(spec), service.train(spec | speculative(window=31))
    assert any(line["grad_norm"] > 0.5 for line in guarded.steps)
    assert late_loss(guarded) < 1.03 * late_loss(sequential)
    assert guarded.summary["steps_per_round"] > 2


def test_an_unset_window_widens_on_an_easy_task_and_stays_narrow_on_a_hard_one(service):
    easy, hard = (steps_of_each_round(service.train(student(momentum(lr)) | speculative())) for lr in (0.001, 1))
    assert max(easy[:2]) <= 2
    assert mean(easy[len(easy) // 2 :]) > 8
    assert max(hard) <= 6 and mean(hard) < 3


def test_an_unset_window_wastes_less_than_a_wide_one_on_a_hard_task(service):
    spec = student(momentum(1), steps=60, validation={})
    own, wide = (service.train(spec | strategy).summary for strategy in (speculative(), speculative(window=12)))
    assert 3 * own["wasted_gradients"] < wide["wasted_gradients"]


# Has BatchNorm, dropout and two micro-batches a step. The correction comes on and goes off as it trains.
CORRECTED = small_job(STEPS, optimizer=momentum(0.05)) | speculative()
WATCHED = CORRECTED | {
    "checkpoint": {"every_steps": SAVE_EVERY, "keep": STEPS},
    "validation": {"every_steps": VALIDATE_EVERY},
}


@pytest.fixture(scope="module")
def parent(shared):
    return shared.submit(WATCHED, "--wait")


@pytest.fixture(scope="module")
def whole(shared, parent):
    return shared.fetch(parent)


@pytest.fixture(scope="module")
def corrected_within_a_round(shared, parent):
    """Saved steps at which the correction is on, by whether the round commits the next step or has refused it."""
    steps = {"accepted": [], "refused": []}
    for step in range(SAVE_EVERY, STEPS, SAVE_EVERY):
        state = speculation_at(shared, parent, step)
        if state["guard"].get("correcting") and state["round"].get("taken"):
            steps["refused" if state["round"].get("nextWindow") else "accepted"].append(step)
    assert all(steps.values()), steps
    return steps


@pytest.mark.usefixtures("corrected_within_a_round")
def test_validations_and_checkpoints_change_neither_the_bytes_nor_the_rounds(service, whole):
    plain = service.train(CORRECTED | {"checkpoint": {"every": "1h"}})
    assert [line["step"] for line in plain.validations] == [STEPS]
    assert [line["step"] for line in whole.validations] == [*range(VALIDATE_EVERY, STEPS, VALIDATE_EVERY), STEPS]
    assert_same_run(plain, whole)
    assert plain.summary["gradient_evaluations"] == whole.summary["gradient_evaluations"]


@pytest.mark.usefixtures("corrected_within_a_round")
def test_the_resolved_job_leaves_the_window_unset_and_gives_the_same_rounds_on_two_slots(service, whole):
    assert whole.spec["strategy"] == {"type": "speculative", "rule": "guarded", "tolerance": 0.5}
    submitted = service.submit(whole.folder / "job.yaml", "--set", "slots={min: 2, max: 2}")
    again = service.finish(submitted)
    assert sum(" joined, over " in event for event in service.events(submitted)) == 2
    assert_same_run(again, whole)
    assert untimed(again.validations) == untimed(whole.validations)
    assert again.summary["gradient_evaluations"] == whole.summary["gradient_evaluations"]


def test_checkpoints_fall_on_the_steps_asked_for_and_count_only_committed_batches(
    service, parent, whole, corrected_within_a_round
):
    best = min(whole.validations, key=lambda line: line["val_loss"])["step"]
    assert service.saved_steps(parent) == sorted({*range(SAVE_EVERY, STEPS + 1, SAVE_EVERY), best})
    assert whole.summary["gradient_evaluations"] > STEPS
    for step in (*(steps[-1] for steps in corrected_within_a_round.values()), STEPS):
        result = service.fetch(parent, "--checkpoint", step)
        assert result.steps == whole.steps[:step]
        assert load_file(result.weights_file)["layers.1.num_batches_tracked"] == step


@pytest.mark.parametrize("next_step", ["accepted", "refused"])
def test_a_fork_from_within_a_corrected_round_ends_on_the_bytes_of_its_parent(
    service, parent, whole, corrected_within_a_round, next_step
):
    step = corrected_within_a_round[next_step][0]
    fork = service.submit(CORRECTED, "--from", f"{parent}@{step}")
    result = service.finish(fork)
    assert any(event.startswith(f"training from step {step} ") for event in service.events(fork))
    assert_same_run(result, whole)
    for name in ("rounds", "gradient_evaluations", "estimated_error"):
        assert result.summary[name] == whole.summary[name], name


@pytest.mark.parametrize(
    ("strategy", "widest"),
    [(speculative(window=2), 2), ({"strategy": {"type": "data_parallel"}}, 1)],
    ids=["window", "data_parallel"],
)
def test_a_fork_from_within_a_round_may_change_the_strategy(
    service, parent, whole, corrected_within_a_round, strategy, widest
):
    step, more = corrected_within_a_round["accepted"][0], 30
    before = service.fetch(parent, "--checkpoint", step).summary["rounds"]
    fork = service.train(CORRECTED | strategy | {"steps": step + more}, "--from", f"{parent}@{step}")
    assert fork.steps[:step] == whole.steps[:step]
    assert [line["step"] for line in fork.steps] == list(range(step + more))
    rounds = fork.summary["rounds"] - before
    assert more / widest <= rounds <= more and (rounds < more) == (widest > 1)
    assert load_file(fork.weights_file)["layers.1.num_batches_tracked"] == step + more


def test_every_arm_of_a_sweep_forks_a_running_job_at_one_step(service):
    endless = small_job() | speculative()
    running = service.start(endless)
    # The arms ask for more slots than there are, and so stay where they were forked.
    queued = service.job_file(endless | {"slots": {"min": 9}})
    arms = service.mlctl("submit", queued, "--from", running, "--sweep", "strategy.tolerance=0,0.5,1").stdout.split()
    results = [service.fetch(arm) for arm in arms]
    assert [result.spec["strategy"]["tolerance"] for result in results] == [0, 0.5, 1]
    ((step, _),) = {(result.summary["steps"], result.bytes) for result in results}
    assert step > 0


def test_status_watch_and_the_summary_agree_with_the_rounds_and_the_gradients(service, parent, whole):
    status = service.status(parent)
    rounds, gradients, error = (
        len(steps_of_each_round(whole)),
        status["gradient_evaluations"],
        status["estimated_error"],
    )
    pace, wasted = STEPS / rounds, gradients - STEPS
    assert pace > 2 and wasted > 0 and 0 < error < whole.spec["strategy"]["tolerance"]
    expected = {"rounds": rounds, "gradient_evaluations": gradients, "estimated_error": error}
    expected |= {"steps_per_round": pace, "wasted_gradients": wasted}
    watched = json.loads(service.mlctl("watch", parent, "--json").stdout.splitlines()[-1])
    for report in (status, watched, whole.summary):
        assert {name: report[name] for name in expected} == expected

    share = f"{100 * (wasted / gradients):.0f}%"
    rows = dict(line.split(maxsplit=1) for line in service.mlctl("status", parent).stdout.splitlines())
    assert rows["rounds"] == f"{rounds}, {pace:.2f} steps a round"
    assert rows["wasted"] == f"{wasted} of {gradients} gradients ({share})"
    assert rows["error"].startswith(f"{error:.2f} ")
    assert f"{pace:.2f} steps a round  {share} wasted  error {error:.2f}" in service.mlctl("watch", parent).stdout


def test_a_data_parallel_job_reports_no_speculation(service):
    submitted = service.submit(small_job(5))
    result = service.finish(submitted)
    assert not {*REPORTED, "steps_per_round", "advice"} & service.status(submitted).keys()
    assert not {*REPORTED, "advice"} & result.summary.keys()
    assert not any("round" in line for line in result.steps)
    for command in ("status", "watch"):
        text = service.mlctl(command, submitted).stdout
        assert "5/5" in text and not re.search("round|wasted|error|faster", text), text


def test_a_job_that_wastes_most_of_its_work_is_told_to_use_data_parallel_and_such_a_fork_is_not(service):
    advice = "data_parallel would be faster"
    # Large batches, so that the time goes on gradients. On one slot each wasted one delays the next step.
    spec = student(momentum(0.5), steps=30, global_batch_size=2048, micro_batch_size=2048, validation={})
    wasteful = service.submit(spec | speculative(window=31, tolerance=1e-30))
    summary = service.finish(wasteful).summary
    assert summary["wasted_gradients"] > 5 * summary["steps"]
    assert advice in summary["advice"]
    assert service.status(wasteful)["advice"] == summary["advice"]
    for command in ("status", "watch"):
        assert service.mlctl(command, wasteful).stdout.count(summary["advice"]) == 1, command

    fork = service.submit(spec | {"steps": 31}, "--from", wasteful)
    assert "advice" not in service.finish(fork).summary
    for command in (["status"], ["status", "--json"], ["watch"]):
        assert advice not in service.mlctl(*command, fork).stdout, command
