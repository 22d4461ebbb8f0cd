"""A link with a long round trip, on loopback. It needs neither root nor a kernel with netem."""

import contextlib
import queue
import socket
import statistics
import threading
import time
from collections.abc import Callable

import service  # noqa: F401

# isort: split
from service_relay import Relay


class SlowLink(Relay):
    """Holds every piece for half of the round trip, while it goes on reading those behind it.

    It adds delay alone: no loss, no limit on bandwidth but that of its own copying, and no wait for TCP's window.
    """

    def __init__(self, target: str, round_trip: float) -> None:
        self._delay = round_trip / 2
        super().__init__(target)

    def _pump(self, source: socket.socket, sink: socket.socket, _: Callable[[bytes], bytes]) -> None:
        under_way: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

        def deliver() -> None:
            with contextlib.suppress(OSError):
                for due, piece in iter(under_way.get, None):
                    if (wait := due - time.monotonic()) > 0:
                        time.sleep(wait)
                    sink.sendall(piece)
            self._cut(source, sink)

        threading.Thread(target=deliver, daemon=True).start()
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 20):
                under_way.put((time.monotonic() + self._delay, piece))
        under_way.put(None)


def measure_round_trip(round_trip: float, size: int, repeats: int = 30) -> float:
    """The median seconds for `size` bytes to cross such a link, and then as many to come back."""
    message = bytes(size)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        SlowLink(f"127.0.0.1:{server.getsockname()[1]}", round_trip) as link,
        socket.create_connection(("127.0.0.1", int(link.address.rpartition(":")[2]))) as near,
        server.accept()[0] as far,
    ):
        for end in (near, far):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        times = []
        for _ in range(repeats):
            start = time.monotonic()
            for sender, receiver in ((near, far), (far, near)):
                sender.sendall(message)
                assert len(receiver.recv(size, socket.MSG_WAITALL)) == size
            times.append(time.monotonic() - start)
    return statistics.median(times)
