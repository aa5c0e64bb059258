"""A child process that decodes Draco meshes under a memory limit. It runs as a script, and exits on any failure.

Each request on standard input is a pickle of a stream and its limit in bytes; each response is a pickle of the arrays.
"""

import pickle
import sys
from contextlib import suppress
from pathlib import Path


def limit_memory_growth(byte_count: int) -> None:
    """Only Linux enforces RLIMIT_AS."""
    if sys.platform == "linux":
        import resource

        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        hard_limit = resource.getrlimit(resource.RLIMIT_AS)[1]
        with suppress(ValueError):  # the hard limit is lower already
            resource.setrlimit(resource.RLIMIT_AS, (used + byte_count, hard_limit))


def serve_requests() -> None:
    import DracoPy

    while True:
        content, memory_limit = pickle.load(sys.stdin.buffer)
        limit_memory_growth(memory_limit)
        mesh = DracoPy.decode(content)
        pickle.dump((mesh.attributes, mesh.faces), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_requests()
