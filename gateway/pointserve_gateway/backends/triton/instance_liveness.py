"""Lets any instance of a Triton model detect that another has died.

Triton never restarts a dead Python stub, still passes its own health checks, and keeps routing requests to the stub. So
each instance binds a numbered abstract socket, which the kernel releases when it dies, and a probe connects to all.
"""

import hashlib
import os
import socket
from contextlib import suppress
from pathlib import Path


class InstanceLiveness:
    def __init__(self, model: str, instance_count: int) -> None:
        server = f"{Path('/proc/self/ns/pid').readlink()} {os.getppid()} {model}"
        prefix = f"\0pointserve-{hashlib.sha256(server.encode()).hexdigest()[:16]}"
        # Twice as many names, because a reload starts the new instances beside the old.
        self._names, self.instance_count = (
            [f"{prefix}-{number}" for number in range(2 * instance_count)],
            instance_count,
        )
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        for name in self._names:
            with suppress(OSError):
                self._socket.bind(name)
                break

    def count_dead_instances(self) -> int:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe_socket:
            live_count = sum(probe_socket.connect_ex(name) == 0 for name in self._names)
        return max(self.instance_count - live_count, 0)
