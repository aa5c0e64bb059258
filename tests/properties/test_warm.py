import json
import subprocess
import sys

import pytest

from pointserve.models.repository import ModelRepository
from tests.support.servers import ROOT


@pytest.mark.parametrize("name", [*ModelRepository().models, "inspect"])
def test_requests_after_warm_up_compile_and_import_nothing(name):
    command = [sys.executable, "-m", "tests.properties.find_lazy_loads", name]
    report = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    assert report.pop("success_fraction") > 0.6
    assert report == {"kernels": [], "imports": []}
