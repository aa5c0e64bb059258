import fcntl
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig, has_gpu
from pointserve.errors import Unavailable
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve.runtime.malloc import configure_malloc
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve_gateway.backends.triton.server import find_backend_python
from pointserve_segmentation.synthetic import generate_street_scan
from pointserve_segmentation.task import SEGMENT
from tests.support.preloading import GC_THRESHOLD
from tests.support.scheduling import assign_groups

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves
if not has_gpu():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def pytest_configure():
    configure_malloc()
    gc.set_threshold(GC_THRESHOLD)


def pytest_collection_modifyitems(items):
    assign_groups(items)


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise traverse torch's and numba's modules


def pytest_unconfigure():
    gc.unfreeze()  # nanobind reports frozen objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"under CI only GPU tests may skip: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def data():
    """The packed samples of the public datasets."""
    if not os.environ.get("POINTSERVE_TEST_DATA"):
        pytest.skip("POINTSERVE_TEST_DATA is not set to the directory of the real datasets")
    return Path(os.environ["POINTSERVE_TEST_DATA"])


@pytest.fixture(scope="session")
def unpacked_set(data, build_shared_directory):
    """A function that unpacks the named dataset once, and returns its directory."""

    def unpack_dataset(name):
        def run_script(directory):
            subprocess.run([sys.executable, data / "unpack.py", directory, name], check=True)

        return build_shared_directory(f"data-{name}", run_script) / name

    return unpack_dataset


@pytest.fixture(scope="session")
def kitti(unpacked_set):
    return unpacked_set("semantickitti")


@pytest.fixture(scope="session")
def real_scan(kitti):
    return np.fromfile(kitti / "sequences/08/velodyne/000000.bin", "<f4").reshape(-1, 4)


@pytest.fixture(scope="session")
def scan():
    return generate_street_scan(0.2)


@pytest.fixture(scope="session")
def starter():
    return ModelRepository().select_model("segment")


@pytest.fixture(scope="session")
def segment(starter):
    """The bundled model's pipeline, called directly."""
    pipeline = SEGMENT.load_model(starter, EngineConfig(pool=ComputePool(2))).pipeline

    def run_pipeline(points, **options):
        cloud = points if isinstance(points, Cloud) else Cloud.from_array(points)
        return pipeline(cloud, parse_options(SEGMENT.options, options), RequestContext())

    return run_pipeline


@pytest.fixture(scope="session")
def has_triton():
    if not shutil.which("tritonserver") and not find_backend_python().wheel_package.exists():
        pytest.skip("needs a Triton server; `make install` gets one on Linux")


@pytest.fixture(scope="session")
def server():
    """An embedded server with the default settings."""
    from tests.support.servers import Server

    with Server() as embedded_server:
        yield embedded_server


@pytest.fixture(scope="session")
def released(data, tmp_path_factory):
    """A function that writes the named reference model as a checkpoint in its authors' format, and returns the path."""
    from tests.support.servers import TRAINING_FORK_SERVER, run_forked

    directory = tmp_path_factory.mktemp("released")

    def write_checkpoint(name):
        script, path = data / "reference/make_checkpoint.py", directory / f"{name}.pth"
        if not path.exists():
            process = run_forked(TRAINING_FORK_SERVER, [script, data / f"reference/{name}.npz", path])
            assert process.returncode == 0, process.stderr
        return path

    return write_checkpoint


@pytest.fixture(scope="session")
def detector_files():
    """The upstream files of PartSLIP's detector, in the Hugging Face cache."""
    from pointserve_partseg.partslip.checkpoint import download_checkpoint

    try:
        return download_checkpoint()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory, worker_id):
    """A function that calls `build(directory)` in only one of the xdist workers, and returns the directory."""
    root = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def build_directory(name, build):
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / name).exists():
                build(staging_directory := tmp_path_factory.mktemp(f"{name}-staging"))
                staging_directory.rename(root / name)
        return root / name

    return build_directory


@pytest.fixture(scope="session")
def pulled_models(detector_files, build_shared_directory):
    """A model directory into which `partslip` has been pulled."""
    from tests.support.servers import run_pointserve_cli

    def pull_model(directory):
        assert "wrote" in run_pointserve_cli("models", "pull", "partslip", "--models", directory).stdout

    return build_shared_directory("pulled", pull_model)
