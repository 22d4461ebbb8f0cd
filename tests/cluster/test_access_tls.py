"""Any address but loopback's own gets TLS. 127.0.0.2 stands in for such an address."""

import subprocess

import pytest
import yaml

from cluster_harness import mlctl, until
from service_harness import Service, assert_same_run, small_job
from service_relay import Relay

HOST = "127.0.0.2"
LISTEN = f"{HOST}:0"


@pytest.fixture
def service(tmp_path):
    with Service(tmp_path, listen=LISTEN) as service:
        yield service


def certify(folder, name, *options):
    """Returns the options that give the coordinator a new certificate and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    files = ["-subj", f"/CN={name}", "-out", certificate, "-keyout", key]
    subprocess.run([*command, *files, *options], check=True, capture_output=True)
    return ["--tls-cert", certificate, "--tls-key", key]


def train_through_a_relay(service):
    """Returns the result, and all that crossed the wire for it."""
    seen = []

    def record(piece):
        seen.append(piece)
        return piece

    with Relay(service.address(), up=record, down=record) as relay:
        service.add_worker("--transport", "socket", "--coordinator", relay.address, wait=False)
        config = service.edited_config("client", address=relay.address)
        job = mlctl("--config", config, "submit", service.job_file(small_job(3, name="confidential")), "--wait").stdout
    return service.fetch(job.strip()), b"".join(seen)


def test_tokens_jobs_and_tensors_are_all_encrypted(service, tmp_path):
    def legible(cluster, result, traffic):
        # The last weights go to a worker only in the snapshot that it validates.
        secrets = {"job": b"confidential", "package": b"mlctl.package", "tensors": result.bytes[-16:]}
        secrets |= {role: cluster.token(role).encode() for role in ("client", "worker")}
        return {name for name, secret in secrets.items() if secret in traffic}

    with Service(tmp_path / "plain") as plain:
        expected, traffic = train_through_a_relay(plain)
        assert legible(plain, expected, traffic) == {"job", "package", "tensors", "client", "worker"}
    result, traffic = train_through_a_relay(service)
    assert legible(service, result, traffic) == set()
    assert_same_run(result, expected)


def test_plain_text_is_refused_at_both_ends(service):
    assert (
        "has no certificate"
        in mlctl("--config", service.edited_config("client", certificate=None), "list", ok=False).stderr
    )
    worker = service.run("mlctl-worker", "--config", service.edited_config("worker", certificate=None))
    assert (worker.returncode, "has no certificate" in worker.stderr) == (1, True)
    assert service.call("JobService/ListJobs")["code"] == "unavailable"


def test_tls_still_needs_the_token(service):
    refusal = mlctl("--config", service.edited_config("client", token=service.token("worker")), "list", ok=False)
    assert "refused the token" in refusal.stderr


def test_a_coordinator_with_another_certificate_is_not_trusted(service, tmp_path):
    with Service(tmp_path / "impostor", listen=LISTEN) as impostor:
        config = service.edited_config("client", address=impostor.address(), token=impostor.token("client"))
        assert "certificate" in mlctl("--config", config, "list", ok=False).stderr.lower()


def test_the_certificate_outlives_a_restart_and_its_key_is_not_handed_out(service):
    before = yaml.safe_load(service.config.read_text())["certificate"]
    service.stop_coordinator()
    service.start_coordinator()
    assert mlctl("--config", service.edited_config("client", certificate=before), "list", "--json").stdout == "[]\n"
    assert "PRIVATE" not in service.config.read_text() + (service.state / "worker.yaml").read_text()


def test_an_operators_certificate_is_trusted_through_its_authority(tmp_path):
    _, authority, _, authority_key = certify(tmp_path, "authority")
    extensions = ["-addext", f"subjectAltName=IP:{HOST}", "-addext", "basicConstraints=CA:FALSE"]
    options = certify(tmp_path, "own", "-CA", authority, "-CAkey", authority_key, *extensions)
    with Service(tmp_path, *options, "--tls-ca", authority, listen=LISTEN) as service:
        assert yaml.safe_load(service.config.read_text())["certificate"].strip() == authority.read_text().strip()
        service.add_worker("--transport", "socket", wait=False)
        service.submit(small_job(2), "--wait")
        misnamed = service.edited_config("worker", server_name="elsewhere.invalid")
        service.spawn("misnamed", "mlctl-worker", "--config", misnamed, "--slots", 1)
        until(lambda: "cannot reach the coordinator" in service.log("misnamed"), "the name to be refused")


def test_a_certificate_that_could_not_work_is_refused_at_the_start(service, tmp_path):
    def refusal(*options):
        done = service.run("mlctl-coordinator", "--state-dir", tmp_path / "other", "--listen", LISTEN, *options)
        assert done.returncode == 1
        return done.stderr

    own = certify(tmp_path, "own", "-addext", f"subjectAltName=IP:{HOST}")
    foreign = certify(tmp_path, "foreign", "-addext", "subjectAltName=DNS:elsewhere.invalid")
    assert f"not for {HOST}" in refusal(*foreign)
    assert "key must be that of the certificate" in refusal(*own[:2], *foreign[2:])
    assert "not in PEM" in refusal("--tls-cert", service.config, *own[2:])
