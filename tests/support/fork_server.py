"""Starts Python programs by forking a process that has already imported their modules and loaded their kernels.

A forked program has its own process, arguments, environment, working directory and output, and exits normally. It
inherits whatever the interpreter or a library reads at import, such as PYTHONPATH or MALLOC_ARENA_MAX. So a test of
those, or of what a program imports, needs `subprocess`.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

from tests.support import preloading

ROOT = Path(__file__).parents[2]
MAX_REQUEST_BYTES = 1 << 20


class ForkedProcess:
    """The subset of `subprocess.Popen` that waits for a process and signals it."""

    def __init__(self, arguments, status_socket):
        self.args, self.returncode, self._status_socket = arguments, None, status_socket
        self.pid = self._receive_integer()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._status_socket, select.POLLIN)
            if not poller.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._receive_integer()
            self._status_socket.close()
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive_integer(self):
        message = self._status_socket.recv(16)
        assert message, "the fork server exited; its traceback is in the captured stderr of its first test"
        return int(message)


class ForkServer:
    """Starts on first use, and calls `preload`, a function of the module `preloading`, once."""

    def __init__(self, preload):
        self._preload, self._lock, self._socket, self._process = preload, threading.Lock(), None, None

    def start_process(self, arguments, environment, stdout, stderr, cwd=None):
        """Run `python ARGUMENTS`, which are `-m MODULE ...` or `SCRIPT ...`. `stdout` and `stderr` are files."""
        request = {"arguments": list(map(str, arguments)), "environment": environment, "cwd": str(cwd or Path.cwd())}
        status_socket, peer_socket = _create_socket_pair()
        with self._lock, peer_socket:
            if self._process is None or self._process.poll() is not None:
                self._start_server()
            descriptors = [file.fileno() for file in (peer_socket, stdout, stderr)]
            socket.send_fds(self._socket, [json.dumps(request, default=os.fspath).encode()], descriptors)
        return ForkedProcess(arguments, status_socket)

    def _start_server(self):
        self._socket, peer_socket = _create_socket_pair()
        command = [sys.executable, "-m", __name__, self._preload.__name__]
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}  # the CLI's default, which numpy reads at import
        with peer_socket:
            self._process = subprocess.Popen(command, stdin=peer_socket, cwd=ROOT, env=environment)
        atexit.register(self._socket.close)  # the server exits at the end of its input


def _create_socket_pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def _fork_process():
    # Python warns about the threads of SciPy's FFT, which stops and restarts them around a fork.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def _serve_requests():
    """Fork a process for each request on standard input. Only those processes return, each with its arguments."""
    control_socket = socket.socket(fileno=os.dup(0))
    with Path(os.devnull).open() as null_file:
        os.dup2(null_file.fileno(), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    while True:
        message, descriptors, *_ = socket.recv_fds(control_socket, MAX_REQUEST_BYTES, 3)
        if not message:
            os._exit(0)
        if _fork_process() == 0:
            control_socket.close()
            _fork_supervised(descriptors[0])
            return _apply_request(json.loads(message), descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_supervised(status_descriptor):
    """Return in a new child. The parent writes the child's pid and exit code to `status_descriptor`, and exits."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := _fork_process():
        try:
            os.write(status_descriptor, b"%d" % pid)
            os.write(status_descriptor, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def _apply_request(request, descriptors):
    os.dup2(descriptors[1], 1)
    os.dup2(descriptors[2], 2)
    for descriptor in descriptors:
        os.close(descriptor)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    return request["arguments"]


def _run_program(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.set_threshold(preloading.GC_THRESHOLD)
    getattr(preloading, sys.argv[1])()
    sys.stdout.flush()  # every child would otherwise write the buffer again
    gc.collect()  # also ends the threads of unreferenced executors
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        thread.join(60)
        assert not thread.is_alive(), f"{sys.argv[1]} left the thread {thread.name} running, which a fork would lose"
    gc.freeze()  # a collection in a child would copy every page that holds an object
    _run_program(_serve_requests())
