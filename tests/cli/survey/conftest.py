import pytest

from tests.support.surveys import generate_map, write_las, write_strips

TILE_FLAGS = "--tile-points", 10_000, "--model", "2dpass-starter"


@pytest.fixture
def segment_survey(run_command):
    """Return a function that runs `segment` with small tiles."""
    return lambda *arguments, **options: run_command("segment", *TILE_FLAGS, *arguments, **options)


@pytest.fixture
def merged_file(tmp_path):
    return write_las(tmp_path / "merged.laz", generate_map())


@pytest.fixture
def strip_masks(tmp_path):
    return write_strips(tmp_path / "strips", generate_map())


@pytest.fixture
def request_sizes(monkeypatch):
    """The point count of each tile that reaches the model in this process."""
    from pointserve_cli.survey import tiles

    sizes, predict_cloud = [], tiles.predict_cloud

    def record_request(predictor, cloud, *arguments):
        sizes.append(len(cloud))
        return predict_cloud(predictor, cloud, *arguments)

    monkeypatch.setattr(tiles, "predict_cloud", record_request)
    return sizes
