"""The same `segment` cases over REST and gRPC, on the embedded backend and on a real Triton."""

import io
import shutil

import numpy as np
import pytest

from pointserve import errors
from pointserve.cloud import Cloud
from pointserve.formats import read_cloud
from pointserve.formats.writers import ply
from pointserve.result import Result
from pointserve.v1 import compact
from pointserve_segmentation.schemas import SegmentAnswer
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import Server, Triton

MAX_BYTES, MAX_POINTS = 8_000_000, 400_000


@pytest.fixture(scope="module", params=["embedded", "triton"])
def gateway(request, starter, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shutil.copytree(starter.path, models / "0-copy")
    limits = "--max-bytes", MAX_BYTES, "--max-points", MAX_POINTS
    if request.param == "embedded":
        with Server("--models", models, *limits) as server:
            yield server
        return
    request.getfixturevalue("has_triton")
    with Triton("--models", models, "--instances", 1) as triton, Server("--triton", triton.address, *limits) as server:
        yield server


class RestClient:
    def __init__(self, server):
        self.http = server.http

    def segment(self, path, **options):
        response = self.http.post("/v1/segment", content=path.read_bytes(), params={"filename": path.name, **options})
        content = response.json()
        if response.is_error:
            assert 400 <= response.status_code == content["status"] < 500
            assert response.headers["content-type"] == "application/problem+json"
            raise errors.create_error(content["code"], content["detail"])
        SegmentAnswer.model_validate(content)
        arrays = {name: np.array(content.pop(name)) for name in ("labels", "confidence") if name in content}
        return Result(content["model"], arrays, content, content["warnings"], content["timings_ms"])

    def models(self):
        return self.http.get("/v1/models").json()["models"]


@pytest.fixture(params=["rest", "grpc"])
def api(request, gateway):
    with gateway.create_client() as client:
        yield RestClient(gateway) if request.param == "rest" else client


@pytest.fixture
def send_file(api, tmp_path):
    def write_and_segment(content, name="scan.bin", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.tobytes())
        return api.segment(tmp_path / name, **options)

    return write_and_segment


def encode_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_labels_match_pipeline(send_file, segment, scan, starter):
    result, expected = send_file(scan), segment(scan)
    assert np.array_equal(result.labels, expected.labels)
    assert (result.model, result.classes) == (starter.name, starter.card.classes)
    assert (result.counts, result.settings) == (expected.counts, expected.settings)
    assert result.timings_ms.keys() == {"decode", "prepare", "network", "map_back", "total"}


def test_real_scan_labels_match_pipeline(send_file, segment, real_scan):
    assert np.array_equal(send_file(real_scan).labels, segment(real_scan).labels)


def test_every_format_gives_same_labels(send_file, segment, scan):
    columns = dict(zip(["x", "y", "z", "intensity"], scan.T, strict=True))
    pcd = f"VERSION .7\nFIELDS x y z intensity\nSIZE 4 4 4 4\nTYPE F F F F\nPOINTS {len(scan)}\nDATA binary\n".encode()
    files = {
        "unnamed": scan,
        "a.npy": encode_npy(scan),
        "wide.npy": encode_npy(scan.astype(np.float64)),
        "a.ply": ply.encode_ply(columns),
        "a.pcd": pcd + scan.tobytes(),
        "a.pcd.bin": np.column_stack([scan, np.arange(len(scan)) % 32]).astype("<f4"),
    }
    for name, content in files.items():
        assert np.array_equal(send_file(content, name).labels, segment(scan).labels), name
    rounded = compact.encode_cloud(Cloud.from_array(scan))
    assert np.array_equal(send_file(rounded, "a.psz").labels, segment(read_cloud(rounded)).labels)


def test_options_reach_pipeline(send_file, segment, scan):
    options = {"confidence": True, "votes": 2, "sensor_height": 2.2, "intensity_scale": "none", "units": "cm"}
    options["extrinsics"] = "0,-1,0,1,1,0,0,2,0,0,1,0"
    centimetres = scan * np.float32([100, 100, 100, 1])
    result, expected = send_file(centimetres, model="0-copy", **options), segment(centimetres, **options)
    assert result.model == "0-copy"
    assert np.array_equal(result.labels, expected.labels)
    assert np.allclose(result.confidence, expected.confidence)


def test_warnings_reach_client(send_file, scan):
    assert [warning[:16] for warning in send_file(scan[:, :3].copy()).warnings] == [
        "read as 3 values",
        "intensity is mis",
    ]


def test_cloud_above_default_grpc_limit_is_accepted(send_file, segment):
    large = generate_street_scan(3.0)
    assert large.nbytes > 5 << 20
    assert np.array_equal(send_file(large, confidence=True).labels, segment(large).labels)


@pytest.mark.parametrize(
    ("make_content", "name", "error_type", "cause"),
    [
        (lambda scan: b"", "a.bin", errors.InvalidInput, "empty"),
        (lambda scan: scan.tobytes()[:-6], "a.bin", errors.InvalidInput, "truncated"),
        (lambda scan: encode_npy(scan)[:-16], "a.npy", errors.InvalidInput, "truncated"),
        (lambda scan: encode_npy(scan), "a.bin", errors.InvalidInput, "content is NumPy"),
        (lambda scan: scan, "a.ply", errors.InvalidInput, "does not start as a PLY"),
        (lambda scan: np.random.default_rng(0).bytes(16_000), "scan", errors.InvalidInput, "filename=scan.bin"),
        (lambda scan: scan[:100] + np.float32([900, 0, 0, 0]), "a.bin", errors.InvalidInput, "no point is in range"),
        (lambda scan: scan * np.float32([1e3, 1e3, 1e3, 1]), "a.bin", errors.InvalidInput, "`units`"),
        (lambda scan: scan * np.nan, "a.bin", errors.InvalidInput, "NaN"),
        (
            lambda scan: b"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 0\nDATA ascii\n",
            "a.pcd",
            errors.InvalidInput,
            "0 points",
        ),
        (lambda scan: bytes(MAX_BYTES + 16), "a.bin", errors.TooLarge, "8,000,000"),
        (lambda scan: bytes(2 * MAX_BYTES), "a.bin", errors.TooLarge, "8,000,000|larger than max"),
        (lambda scan: bytes(16 * (MAX_POINTS + 1)), "a.bin", errors.TooLarge, "400,001 points"),
        (lambda scan: compact.HEADER.pack(compact.SIGNATURE, 2**32 - 1, 0.01, 1), "a.psz", errors.TooLarge, "points"),
    ],
)
def test_invalid_cloud_is_rejected_with_cause(send_file, scan, make_content, name, error_type, cause):
    with pytest.raises(error_type, match=cause):
        send_file(make_content(scan), name)


@pytest.mark.parametrize(
    ("options", "error_type", "cause"),
    [
        ({"model": "../nope"}, errors.NotFound, "0-copy"),
        ({"votes": 0}, errors.InvalidInput, "votes='0'"),
        ({"vote": 2}, errors.InvalidInput, "no option 'vote'"),
        ({"sensor_height": "nan"}, errors.InvalidInput, "sensor_height"),
        ({"up": "north"}, errors.InvalidInput, "up='north'"),
        ({"extrinsics": "1,2,3"}, errors.InvalidInput, "3×4"),
        ({"extrinsics": "2,0,0,0,0,2,0,0,0,0,2,0"}, errors.InvalidInput, "rotation"),
    ],
)
def test_invalid_option_is_named_in_error(send_file, scan, options, error_type, cause):
    with pytest.raises(error_type, match=cause):
        send_file(scan, **options)


def test_model_list_has_card_and_engine(api, starter):
    models = {model["name"]: model for model in api.models()}
    defaults = {name: model["default"] for name, model in models.items()}
    assert defaults == {starter.name: True, "aerial-starter": False, "pct-indoor": False, "0-copy": False}
    assert models[starter.name]["weights_sha256"] == starter.card.weights_sha256
    assert models[starter.name]["engine"] in ("cpu", "cuda")


def test_stream_returns_every_result_in_order(gateway, segment, scan):
    frames = [scan, scan[:0], scan[::2], scan[:100] + np.float32([900, 0, 0, 0]), scan[::3]]
    with gateway.create_client() as client:
        results = list(client.stream(frames))
    assert [result.frame_id for result in results] == [0, 1, 2, 3, 4]
    assert [result.error and result.error.code for result in results] == [None, "invalid_input"] * 2 + [None]
    for frame, result in list(zip(frames, results, strict=True))[::2]:
        assert np.array_equal(result.labels, segment(frame, **result.settings).labels)
