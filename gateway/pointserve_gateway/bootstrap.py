"""Gives each missing key of a Kubernetes secret a random value, and never changes one that is set.

python -m pointserve_gateway.bootstrap CREDENTIALS SECRET KEY...
"""

import json
import os
import secrets
import ssl
import sys
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any


def generate_missing_keys(credentials: Path, secret: str, keys: list[str]) -> list[str]:
    """`credentials` holds a service account's token, ca.crt and namespace. Returns the keys that were generated."""
    path = f"/api/v1/namespaces/{(credentials / 'namespace').read_text().strip()}/secrets/{secret}"
    token = (credentials / "token").read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"}
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    context = ssl.create_default_context(cafile=credentials / "ca.crt")
    # Strict mode requires key identifier extensions, which the certificates of EKS and MicroK8s lack.
    # The chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    api = HTTPSConnection(host, port, timeout=30, context=context)

    def call_api(method: str, body: object = None) -> Any:
        api.request(method, path, json.dumps(body) if body else None, headers)
        response = api.getresponse()
        content = json.load(response)
        if response.status not in (HTTPStatus.OK, HTTPStatus.CONFLICT):
            raise OSError(f"{method} {path}: {content['message']}")
        return content if response.status == HTTPStatus.OK else None

    while True:
        current = call_api("GET")
        values = {key: secrets.token_hex(24) for key in keys if not current.get("data", {}).get(key)}
        # Naming the version makes the patch fail if another replica got there first.
        version = {"resourceVersion": current["metadata"]["resourceVersion"]}
        if not values or call_api("PATCH", {"metadata": version, "stringData": values}):
            return list(values)


if __name__ == "__main__":
    print("generated:", ", ".join(generate_missing_keys(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])) or "nothing")
