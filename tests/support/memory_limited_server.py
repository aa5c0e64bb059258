"""A server with every task, whose data segment may grow by only `headroom_mb` after start-up."""

import re
import resource
from pathlib import Path

from tests.support.servers import Server


class MemoryLimitedServer(Server):
    def __init__(self, *flags, headroom_mb):
        # Each of glibc's arenas keeps what it has freed, which would count against the limit.
        super().__init__("--threads", 1, *flags, env={"POINTSERVE_TASKS": "", "MALLOC_ARENA_MAX": "1"})
        limit_bytes = (self.read_status_mb("VmData") + headroom_mb) << 20
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))

    def read_status_mb(self, field):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) >> 10
