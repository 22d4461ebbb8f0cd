"""A cluster whose coordinator and workers are each in a network namespace, joined by veth pairs."""

import os
import subprocess
import sys
from pathlib import Path

import service  # noqa: F401

# isort: split
from cluster_harness import until
from service_harness import Service

INSIDE = "MLCTL_BENCH_IN_NAMESPACE"
# From the range that is set aside for benchmarks. No namespace here has a route to anywhere else.
SUBNET = "198.18.0"


def ip(*args: object, host: int | None = None) -> None:
    enter = ["nsenter", f"--target={host}", "--net"] if host else []
    subprocess.run([*enter, "ip", *map(str, args)], check=True)


def enter_own_network() -> None:
    """Starts this program again in a namespace of its own, which needs no root and goes when the program ends."""
    if INSIDE not in os.environ:
        os.environ[INSIDE] = "1"
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    ip("link", "set", "lo", "up")
    # With no address of its own a bridge takes that of a port, and cutting that port would cut the others too.
    ip("link", "add", "switch", "up", "address", "02:00:00:00:00:01", "type", "bridge")
    ip("address", "add", f"{SUBNET}.1/24", "dev", "switch")


class Hosts(Service):
    """The coordinator and mlctl are in this process's namespace, and each worker is in a new one."""

    def __init__(self, folder: Path) -> None:
        self._ports: dict[str, str] = {}
        super().__init__(folder, listen=f"{SUBNET}.1:0")

    def spawn(self, name: str, *command: object) -> subprocess.Popen[bytes]:
        if command[0] != "mlctl-worker":
            return super().spawn(name, *command)
        process = super().spawn(name, "unshare", "--net", *command)
        until(lambda: os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net"), "a namespace")
        self._ports[name] = port = f"port{process.pid}"
        ip("link", "add", port, "up", "master", "switch", "type", "veth", "peer", "eth0", "netns", process.pid)
        ip("address", "add", f"{SUBNET}.{len(self._ports) + 1}/24", "dev", "eth0", host=process.pid)
        ip("link", "set", "eth0", "up", host=process.pid)
        return process

    def cut(self, worker: str) -> None:
        """Its packets vanish, and neither end is told."""
        ip("link", "set", self._ports[worker], "nomaster")

    def heal(self, worker: str) -> None:
        ip("link", "set", self._ports[worker], "master", "switch")

    def gigabytes_through(self, worker: str) -> float:
        lines = (line.split() for line in Path("/proc/self/net/dev").read_text().splitlines())
        (counters,) = (line for line in lines if line[0] == f"{self._ports[worker]}:")
        return (int(counters[1]) + int(counters[9])) / 1e9
