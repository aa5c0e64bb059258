from tests.support.servers import Process, find_free_port

DURABILITY_FLAGS = ("--appendonly", "yes", "--appendfsync", "always")


class RedisServer(Process):
    """`restart` uses the same directory and port, as after a crash."""

    def __init__(self, directory, *flags, port=None):
        self.directory, self.port = directory, port or find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        super().__init__(
            ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--dir", directory, *DURABILITY_FLAGS, *flags]
        )
        self.wait_for_line("Ready to accept connections")

    def restart(self):
        return RedisServer(self.directory, port=self.port)
