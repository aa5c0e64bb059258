import pytest

from pointserve.engines import EngineConfig
from pointserve.models.repository import ModelRepository
from pointserve_segmentation.aerial.pipeline import load_model


@pytest.fixture(scope="session")
def aerial_model():
    return ModelRepository().get_model("aerial-starter")


@pytest.fixture(scope="session")
def loaded_model(aerial_model):
    return load_model(aerial_model, EngineConfig("cpu"))
