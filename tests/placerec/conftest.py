import numpy as np
import pytest

from pointserve.engines import EngineConfig
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve.models.repository import ModelRepository
from pointserve.runtime.compute_pool import ComputePool
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.task import LOCATE


@pytest.fixture(scope="session")
def voloc_model():
    return ModelRepository().select_model("locate")


@pytest.fixture(scope="session")
def loaded_model(voloc_model):
    return LOCATE.load_model(voloc_model, EngineConfig(pool=ComputePool(2)))


@pytest.fixture(scope="session")
def synthetic_map(voloc_model, loaded_model):
    """Six synthetic submaps, named by their seeds, at UTM-sized poses."""
    map = InMemoryMap(voloc_model, loaded_model)
    for seed in range(6):
        map.add_submap(
            str(seed),
            make_rigid_transform(make_yaw_rotation(seed), np.array([620_000.0 + 200 * seed, 5_735_000, 90])),
            generate_cloud(seed=seed),
        )
    return map


@pytest.fixture(scope="session")
def depoco_model(data, tmp_path_factory):
    from pointserve_placerec.training import import_checkpoint

    return import_checkpoint(data / "reference/depoco_e1", tmp_path_factory.mktemp("models") / "e1")
