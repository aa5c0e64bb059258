import numpy as np
import pytest

from pointserve.engines import EngineConfig
from pointserve.formats import read_file
from pointserve.models.folder import Model
from pointserve.runtime.compute_pool import ComputePool
from pointserve.schemas import parse_options
from pointserve.task import RequestContext
from pointserve_partseg.task import PARTS
from tests.support.servers import run_pointserve_cli

ENGINE_CONFIG = EngineConfig(pool=ComputePool(2))


@pytest.fixture(scope="session")
def pipeline(pulled_models):
    return PARTS.load_model(Model.open(pulled_models / "partslip"), ENGINE_CONFIG).pipeline


@pytest.fixture(scope="session")
def run_prompt(pipeline):
    def run_pipeline(cloud, prompt, context=None, **options):
        return pipeline(cloud, parse_options(PARTS.options, {"prompt": prompt, **options}), context or RequestContext())

    return run_pipeline


@pytest.fixture(scope="session")
def parts_dataset(unpacked_set):
    return unpacked_set("parts")


@pytest.fixture(scope="session")
def chair_file(parts_dataset):
    """Its labels are arm, back, leg, seat and wheel."""
    return parts_dataset / "Chair/train/Chair_2490.ply"


@pytest.fixture(scope="session")
def chair(chair_file):
    return read_file(chair_file)


@pytest.fixture(scope="session")
def tuned_models(pulled_models, parts_dataset, build_shared_directory):
    """A models directory that holds only `chairs`, tuned on the chair, without its base model."""

    def tune_model(directory):
        (directory / "partslip").symlink_to(pulled_models / "partslip")
        run_pointserve_cli("train", "partslip", parts_dataset / "Chair", "--name", "chairs", "--models", directory)
        (directory / "partslip").unlink()

    return build_shared_directory("tuned", tune_model)


@pytest.fixture(scope="session")
def compute_iou():
    return lambda actual, expected: np.sum(actual & expected) / np.sum(actual | expected)
