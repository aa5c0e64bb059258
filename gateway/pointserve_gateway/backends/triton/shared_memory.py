"""Shared memory between a gateway and a Triton on the same machine, so that large clouds bypass the socket.

A region is a memfd, opened through /proc. The kernel frees it even if both processes are killed, it uses no space in
/dev/shm, and Triton's own shared-memory API can stay disabled. Its name holds a secret that the gateway sends with each
request, so that no other client of Triton can make it read a region.
"""

import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pointserve.cloud import Array

Address = tuple[int, int, str]  # process id, file descriptor and secret
MAX_IDLE_BYTES = 64 << 20  # of unused regions; filling fresh pages costs five times as much as filling used ones


def _create_memory_file(name: str) -> int:
    """Call libc directly: the portable Python builds that uv downloads have no `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


class SharedRegion:
    def __init__(self, size: int) -> None:
        secret = secrets.token_hex(16)
        descriptor = _create_memory_file(f"pointserve-{secret}")
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, size)
        self.address: Address = os.getpid(), descriptor, secret
        self.bytes = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)

    def read_bytes(self, offset: int, byte_count: int) -> Array:
        """Copy out what the model wrote, which may lie past the end of `bytes`."""
        content = np.empty(byte_count, np.uint8)
        os.preadv(self.address[1], [content.data], offset)
        return content


class SharedMemoryPool:
    def __init__(self) -> None:
        self._free: list[SharedRegion] = []

    @contextmanager
    def acquire_region(self, size: int) -> Iterator[SharedRegion]:
        """If the block fails, Triton may still be reading the region, so it is never used again."""
        candidates = [region for region in self._free if len(region.bytes) >= size]
        if candidates:
            self._free.remove(region := min(candidates, key=lambda region: len(region.bytes)))
        else:
            region = SharedRegion(size + size // 8)  # a sensor's next scan may be a little larger
        yield region
        if len(region.bytes) <= MAX_IDLE_BYTES:
            self._free.append(region)
        while sum(len(idle.bytes) for idle in self._free) > MAX_IDLE_BYTES:
            del self._free[0]


def open_peer_region(address: Address) -> BinaryIO | None:
    """Return None if the gateway runs as another user, or in another container."""
    process_id, descriptor, secret = address
    link, name = Path(f"/proc/{int(process_id)}/fd/{int(descriptor)}"), Path(f"/memfd:pointserve-{secret} (deleted)")
    with suppress(OSError):
        if link.readlink() == name:
            file = link.open("r+b")
            # The region of a cancelled request may have been closed since, and its descriptor reused.
            if Path(f"/proc/self/fd/{file.fileno()}").readlink() == name:
                return file
            file.close()
    return None


def map_region(file: BinaryIO, size: int) -> Array:
    return np.frombuffer(mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ), np.uint8)
