"""The commands that submit, name, report on and end jobs."""

import json
import os

import pytest

from cluster_harness import mlctl, until
from service_harness import ENDLESS, Service, assert_same_run, small_job
from service_relay import Relay


@pytest.fixture(scope="module")
def finished(shared):
    job = shared.submit(small_job(12, name="finished", checkpoint={"every_steps": 6}), "--wait")
    assert shared.status(job)["state"] == "succeeded"
    return job


@pytest.fixture
def idle(tmp_path):
    """With no worker, its jobs stay queued."""
    with Service(tmp_path) as service:
        yield service


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_every_report_has_a_json_form(service, finished):
    status = service.status(finished)
    assert status.items() >= {"id": finished, "state": "succeeded", "step": 12, "steps": 12, "reason": ""}.items()
    assert status in service.json("list")
    assert service.json("wait", finished) == status
    assert json_lines(service.mlctl("watch", finished, "--json").stdout)[-1] == status
    assert service.events(finished)[-1] == "succeeded at step 12"
    assert service.saved_steps(finished) == [6, 12]
    assert [(worker["name"], worker["slots"]) for worker in service.json("workers")] == [("w1", 2)]
    result = service.fetch(finished)
    assert json_lines(service.mlctl("metrics", finished, "--json").stdout) == result.steps + result.validations
    assert (status["loss"], status["val_loss"]) == (result.steps[-1]["loss"], result.summary["val_loss"])


def test_every_report_has_a_form_for_people(service, finished):
    expected = {
        "status": "12/12",
        "watch": "succeeded at step 12",
        "wait": "succeeded at step 12",
        "logs": "saved step 6",
        "metrics": "step 11",
        "checkpoints": "latest, best",
    }
    for command, text in expected.items():
        assert text in service.mlctl(command, finished).stdout, command
    assert f"{finished}  finished" in service.mlctl("list").stdout
    assert "w1" in service.mlctl("workers").stdout


def test_followers_print_as_the_job_runs_and_end_with_it(service):
    job = service.submit(small_job())
    commands = {"watch": [], "wait": [], "logs": ["-f"], "metrics": ["-f"]}
    followers = {name: service.background(name, name, job, "--json", *flags) for name, flags in commands.items()}
    until(lambda: all(service.log(name) for name in ("watch", "logs", "metrics")), "the followers to print")
    assert all(follower.poll() is None for follower in followers.values())

    step = service.cancel(job)
    until(lambda: all(follower.poll() is not None for follower in followers.values()), "the followers to end")
    assert {name for name, follower in followers.items() if follower.returncode != 0} == {"watch", "wait"}
    assert json_lines(service.log("watch"))[-1]["state"] == json.loads(service.log("wait"))["state"] == "cancelled"
    assert [line["text"] for line in json_lines(service.log("logs"))] == service.events(job)
    assert [line["step"] for line in json_lines(service.log("metrics"))] == list(range(step))


def test_a_job_goes_by_its_id_the_start_of_it_or_its_name(idle):
    older, newer = (idle.submit(small_job(name="twin")) for _ in range(2))
    assert idle.status(older[:8])["id"] == older
    assert idle.status("twin")["id"] == newer
    assert [job["id"] for job in idle.json("list")] == [newer, older]
    assert [job["id"] for job in idle.json("list", "--limit", 1)] == [newer]


def test_the_start_of_several_ids_is_refused(idle):
    # Of seventeen ids in hex, two start alike.
    sweep = "priority=" + ",".join(map(str, range(17)))
    starts = [job[0] for job in idle.mlctl("submit", idle.job_file(small_job()), "--sweep", sweep).stdout.split()]
    assert "several ids" in idle.mlctl("cancel", max(starts, key=starts.count), ok=False).stderr
    assert {job["state"] for job in idle.json("list")} == {"queued"}


def test_every_command_says_that_there_is_no_such_job(service, finished):
    for command in ("status", "watch", "wait", "logs", "metrics", "checkpoints", "cancel", "resume", "delete"):
        for name in ("nothing", ""):
            refusal = service.mlctl(command, name, "--json", ok=False)
            assert (refusal.stdout, f"no job '{name}'" in refusal.stderr) == ("", True), refusal
    assert "no worker 'nobody'" in service.mlctl("drain", "nobody", ok=False).stderr


def test_commands_that_do_not_fit_a_state_say_what_would(idle, service, finished):
    job = idle.submit(small_job())
    assert "cancel it first" in idle.mlctl("delete", job, ok=False).stderr
    assert "cancel it first" in idle.mlctl("resume", job, ok=False).stderr
    assert "not saved a step" in idle.mlctl("fetch", job, "--output", idle.folder / "none", ok=False).stderr
    assert "has succeeded" in service.mlctl("cancel", finished, ok=False).stderr
    assert "--set steps=" in service.mlctl("resume", finished, ok=False).stderr


def test_cancel_resume_and_delete_report_the_job_in_json(idle):
    job = idle.submit(small_job())
    assert idle.json("cancel", job)["state"] == idle.json("cancel", job)["state"] == "cancelled"
    assert idle.json("resume", job).items() >= {"id": job, "state": "queued", "steps": ENDLESS}.items()
    idle.cancel(job)
    assert idle.json("delete", job)["id"] == job
    assert idle.json("list") == []


def test_the_shell_completes_commands_options_jobs_and_workers(service, finished):
    def complete(line):
        env = {"COMP_LINE": line, "COMP_POINT": len(line), "MLCTL_CONFIG": service.config}
        return mlctl("complete", "--", "mlctl", *line.split(" ")[:-3:-1], env=env).stdout.split()

    registered = service.run("bash", "-c", "source <(mlctl completion bash); complete -p mlctl")
    assert "mlctl complete --" in registered.stdout
    assert complete("mlctl chec") == ["check", "checkpoints"]
    assert complete("mlctl fetch --che") == ["--checkpoint"]
    assert complete("mlctl status finis") == ["finished"]
    assert complete(f"mlctl cancel {finished[:8]}") == [finished]
    assert complete("mlctl drain w") == ["w1"]


def test_a_submit_whose_answer_is_lost_is_retried_and_makes_one_job(idle):
    lost = []

    def lose_first_answer(piece):
        if b"sent-twice" not in piece or lost:
            return piece
        lost.append(piece)
        return None

    with Relay(idle.address(), down=lose_first_answer) as relay:
        config = idle.edited_config("client", address=relay.address)
        printed = mlctl("--config", config, "submit", idle.job_file(small_job(name="sent-twice"))).stdout
    assert lost
    assert [job["id"] for job in idle.json("list")] == printed.split()


def test_a_sweep_makes_a_job_for_each_combination(service):
    sweeps = ["--sweep", "optimizer.lr=1e-2,1e-5", "--sweep", "optimizer.betas=[0.9, 0.99],[0.5, 0.9]"]
    spec = small_job(4, schedule={"type": "constant"})
    jobs = service.mlctl("submit", service.job_file(spec), *sweeps, "--wait").stdout.splitlines()
    results = [service.fetch(job) for job in jobs]
    assert [(result.steps[0]["lr"], result.spec["optimizer"]["betas"][0]) for result in results] == [
        (1e-2, 0.9),
        (1e-2, 0.5),
        (1e-5, 0.9),
        (1e-5, 0.5),
    ]
    assert len({result.bytes for result in results}) == len({result.summary["name"] for result in results}) == 4


def test_a_sweep_with_one_bad_value_submits_nothing(idle):
    refusal = idle.mlctl("submit", idle.job_file(small_job()), "--sweep", "optimizer.lr=1e-3,-1", ok=False)
    assert "optimizer.lr" in refusal.stderr
    assert idle.json("list") == []


def test_a_job_needs_none_of_the_clients_files_once_submitted(service, finished, tmp_path):
    package = service.package(small_job())
    spec = small_job(12, model={"package": str(package)}, slots={"min": 3})
    job = service.submit(spec)
    package.unlink()
    service.cancel(job)
    service.mlctl("resume", job, "--set", "slots.min=1", "--set", "slots.max=1")
    assert_same_run(service.finish(job), service.fetch(finished))


def test_delete_frees_the_files_that_no_other_job_uses(idle):
    def blobs():
        return set(os.listdir(idle.state / "blobs"))

    spec = small_job()
    first = idle.submit(spec)
    shared_blobs = blobs()
    package = idle.package(spec)
    package.write_bytes(package.read_bytes().replace(b"service_model.py", b"another_model.py"))
    second = idle.submit(spec | {"model": {"package": str(package)}})
    assert len(blobs() - shared_blobs) == 1
    idle.cancel_all()

    idle.mlctl("delete", second)
    assert blobs() == shared_blobs
    idle.mlctl("delete", first)
    assert blobs() == set()
    assert idle.status(idle.submit(spec))["state"] == "queued"


def test_delete_removes_a_jobs_checkpoints_and_spares_its_fork(service):
    parent = service.submit(small_job(3), "--wait")
    fork = service.submit(small_job(6, slots={"min": 3}), "--from", parent)
    service.mlctl("delete", parent)
    assert not service.files_of(parent).exists()
    assert "no job" in service.mlctl("status", parent, ok=False).stderr
    assert service.fetch(fork).summary["steps"] == 3
