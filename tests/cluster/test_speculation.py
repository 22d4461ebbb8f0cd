"""The speculative strategy follows the published rule."""

import pytest

from training_reference import TOLERANCE, Reference, job, load

EXACT = {"type": "speculative", "rule": "adaptive_threshold", "window": 4, "threshold": 0, "ema_decay": 1}


@pytest.mark.parametrize(
    ("aggregate", "window", "optimizer"),
    [
        ("median", 6, {"type": "adam", "lr": 1e-2, "clip_norm": 0.6}),
        ("mean", 4, {"type": "sgd", "lr": 0.1, "momentum": 0.9}),
    ],
    ids=["median", "mean"],
)
def test_rounds_and_weights_are_those_of_the_published_rule(training_cluster, aggregate, window, optimizer):
    rule = {"type": "speculative", "rule": "adaptive_threshold", "window": window, "threshold": 2, "ema_decay": 0.5}
    spec = job(optimizer=optimizer, schedule={"warmup_steps": 2}, strategy=rule | {"aggregate": aggregate})
    submitted = training_cluster.submit(spec)
    reference = Reference(spec)
    rounds = reference.speculate()
    other = {"aggregate": "mean" if aggregate == "median" else "median"}
    assert rounds != Reference(spec | {"strategy": rule | other}).speculate()
    assert any(1 < accepted < planned for planned, accepted in rounds) and (window, window) in rounds

    result = training_cluster.finish(submitted)
    assert result.summary["rounds"] == len(rounds)
    assert result.summary["gradient_evaluations"] == sum(planned for planned, _ in rounds)
    assert [line["step"] for line in result.steps] == list(range(50))
    assert reference.error_of(result) < TOLERANCE


@pytest.mark.parametrize("model", ["Noisy", "Centred"])
def test_a_threshold_of_zero_gives_the_bytes_of_data_parallel(training_cluster, model):
    spec = job(model, shuffle=True, micro_batch_size=6, optimizer={"lr": 3e-3, "clip_norm": 0.6})
    jobs = [training_cluster.submit(spec), training_cluster.submit(spec | {"strategy": EXACT})]
    sequential, speculative = map(training_cluster.finish, jobs)
    assert speculative.bytes == sequential.bytes
    guessed = speculative.summary["gradient_evaluations"] > 50
    assert guessed == (model == "Noisy"), "only a rewritten buffer narrows the window to one"


def test_a_nan_at_a_guess_only_cuts_the_round(training_cluster):
    accept_all = {"type": "speculative", "rule": "adaptive_threshold", "window": 7, "threshold": 1e30, "ema_decay": 1}
    spec = job("Clock", steps=12, optimizer={"type": "sgd", "lr": 1}, strategy=accept_all)
    result = training_cluster.train(spec)
    assert result.summary["rounds"] == 4
    assert load(spec, result).time.item() == pytest.approx(12)


@pytest.mark.parametrize("strategy", ["data_parallel", "speculative"])
def test_a_nan_at_the_committed_weights_fails_the_job_and_names_the_step(training_cluster, strategy):
    submitted = training_cluster.submit(job("Clock", optimizer={"type": "sgd", "lr": 0}, strategy={"type": strategy}))
    assert "step 3: the loss is NaN" in training_cluster.mlctl("wait", submitted, ok=False).stderr
    status = training_cluster.status(submitted)
    assert (status["state"], status["step"]) == ("failed", 3)
    assert "step 3" in status["reason"]
