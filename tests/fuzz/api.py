"""Fuzzes the REST API from its OpenAPI document, with schemathesis, on a server that it starts on loopback.

    python tests/fuzz/api.py --minutes 10 [--seed N] [--models DIR]

It fails on a 5xx, a response that violates the document, a timeout, or memory use above the server's limit.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import argparse
import itertools
import json
import pickle
import re
import tempfile
import time
import unittest
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

import hypothesis
import requests
import schemathesis
from schemathesis import GenerationMode
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks

from tests.fuzz.valid_inputs import ValidInputGenerator
from tests.gateway.test_openapi import forbid_additional_properties
from tests.support.memory_limited_server import MemoryLimitedServer

TIMEOUT_S = 60
MEMORY_HEADROOM_MB = 2000
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class ApiFuzzer:
    def __init__(self, server: MemoryLimitedServer, seed: int) -> None:
        self.server, self.generator = server, ValidInputGenerator(server, seed)
        self.session = requests.Session()
        self.session.trust_env = False  # no proxy
        self.statuses: dict[str, Counter[int]] = defaultdict(Counter)
        self.findings: dict[str, Path] = {}
        self.max_latency_s = 0.0

    def fuzz_operation(self, operation: Any, mode: GenerationMode, example_count: int) -> None:
        @hypothesis.seed(self.generator.random.getrandbits(64))
        @hypothesis.settings(
            max_examples=example_count,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def collect_case(case: Any) -> None:
            cases.append(case)

        cases: list[Any] = []
        with suppress(hypothesis.errors.Unsatisfiable, unittest.SkipTest):  # no negative case exists
            collect_case()
        self.generator.restore_map()
        for case in cases:
            self.send_case(case, self.generator.rewrite_case(case, keep_options=mode.is_negative))

    def send_case(self, case: Any, body_description: str) -> None:
        try:
            response = case.call(self.server.url, self.session, timeout=TIMEOUT_S, allow_redirects=False)
        except requests.RequestException as error:
            self.record_finding(case, body_description, repr(error))
            raise
        self.statuses[case.operation.label][response.status_code] += 1
        self.max_latency_s = max(self.max_latency_s, response.elapsed)
        if response.status_code == 307:  # a name that the client dropped from the path, such as "."
            return
        try:
            case.validate_response(response, checks=CHECKS)
        except FailureGroup as failures:
            cause = (
                self.get_last_traceback()
                if response.status_code == 500
                else failures.exceptions[0].message.split("\n\nValue")[0]
            )
            self.record_finding(case, body_description, cause)
        if case.path == "/v1/analyze" and b'"status":5' in response.content:
            self.record_finding(case, body_description, self.get_last_traceback())

    def get_last_traceback(self) -> str:
        """Return the end of the last traceback in the server's log."""
        lines = [line for line in self.server.log.splitlines() if '"traceback"' in line]
        return "\n".join(json.loads(lines[-1])["traceback"].splitlines()[-7:]) if lines else "a 5xx"

    def record_finding(self, case: Any, body_description: str, problem: str) -> None:
        if (signature := re.sub(r"\d+", "", problem.split(" ... ")[-1])) not in self.findings:
            self.findings[signature] = path = Path(tempfile.mkdtemp(prefix="pointserve-fuzz-"), "request.pickle")
            path.write_bytes(pickle.dumps((case.method, case.formatted_path, case.query, case.body)))
            print(
                f"\n{case.method} {case.formatted_path} {case.query!r:.300} with {body_description}, in {path}",
                flush=True,
            )
            print(problem[:1200], flush=True)

    def print_report(self) -> None:
        for label, statuses in self.statuses.items():
            print(label, dict(sorted(statuses.items())))
        warnings = {json.loads(line)["message"] for line in self.server.log.splitlines() if "Warning: " in line}
        print(*sorted(warnings), sep="", end="")
        total, peak = sum(statuses.total() for statuses in self.statuses.values()), self.server.read_status_mb("VmHWM")
        print(f"{total:,} requests, {len(self.findings)} findings; slowest {self.max_latency_s:.1f} s, peak {peak} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", help="More models, such as the pulled detector.")
    arguments = parser.parse_args()
    with MemoryLimitedServer(
        *(["--models", arguments.models] if arguments.models else []), headroom_mb=MEMORY_HEADROOM_MB
    ) as server:
        schema = schemathesis.openapi.from_dict(forbid_additional_properties(server.http.get("/openapi.json").json()))
        schema.validate()
        operations = [result.ok() for result in schema.get_all_operations()]
        fuzzer, deadline = ApiFuzzer(server, arguments.seed), time.monotonic() + 60 * arguments.minutes
        for operation in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.cycle(operations)):
            example_count = 40 if operation.body else 8
            fuzzer.fuzz_operation(operation, GenerationMode.POSITIVE, example_count)
            fuzzer.fuzz_operation(operation, GenerationMode.NEGATIVE, example_count // 4)
        fuzzer.print_report()
    sys.exit(bool(fuzzer.findings))


if __name__ == "__main__":
    main()
