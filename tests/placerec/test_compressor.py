import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy

from pointserve.cloud import Cloud
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import PaddedDenseEngine
from pointserve.errors import InvalidInput, TooLarge
from pointserve_placerec.compressor.codec import Codec
from pointserve_placerec.compressor.codes import Codes, pack_codes, unpack_codes
from pointserve_placerec.compressor.config import DEPOCO_CONFIGS, CompressorConfig
from pointserve_placerec.compressor.inputs import build_encoder_inputs, iter_input_chunks
from pointserve_placerec.compressor.serialization import MAX_COMPRESSOR_BYTES, deserialize_compressor
from pointserve_placerec.evaluation.scoring import compute_chamfer_distance
from pointserve_placerec.mapping.sequences import open_sequence
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.schemas import LocateOptions
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.task import LOCATE

PUBLISHED_DEPOCO_ERROR_M = 0.084


@pytest.fixture(scope="module")
def codec(synthetic_map):
    return Codec(synthetic_map.compressor, EngineConfig())


def sort_code_rows(codes):
    return sorted(np.column_stack(codes[:2]).round(3).tolist())


def test_pack_codes_round_trips(codec):
    codes = codec.encode(np.concatenate([generate_cloud(0.1).xyz, [[-499, 499, 300]]]), "-y")
    unpacked = unpack_codes(pack_codes(codes, codec.config), codec.config)
    assert np.allclose(sort_code_rows(unpacked), sort_code_rows(codes), atol=2e-3) and unpacked.up == "-y"


def test_unpack_codes_reads_format_1():
    config = CompressorConfig(cells=(0.3125, 0.625, 1.25), subcells=(4, 4, 8), features=2, levels=4)
    record = "0100020000000000fdffffff4101040002007801faff1f20466680181800e26001889901b0c3cc0c"
    record += "0c0c0c0c0c8d4c0c0c0c0c0c0c0044d9035b"
    codes = unpack_codes(bytes.fromhex(record), config)
    assert codes.xyz.tolist() == [[0.15625, 0.46875, -1.171875], [400.15625, -2.65625, 0.078125]]
    assert codes.features.tolist() == [[1, -0.25], [0, -1]]


@pytest.mark.parametrize("config", [CompressorConfig(), DEPOCO_CONFIGS["e1"]])
def test_unpack_codes_rejects_or_bounds_damaged_records(config):
    rng = np.random.default_rng(0)
    record = pack_codes(Codes(rng.uniform(-30, 30, (40, 3)), rng.uniform(-1, 1, (40, config.features))), config)
    for end in range(len(record)):
        with pytest.raises(InvalidInput):
            unpack_codes(record[:end], config)
        try:
            assert np.abs(unpack_codes(record[:end] + b"\xff" + record[end + 1 :], config).xyz).max() < 1000
        except InvalidInput as error:
            assert ("upgrade" if end == 0 else "damaged") in str(error)


def test_encode_rejects_oversized_submap(codec):
    with pytest.raises(TooLarge, match="cut it"):
        codec.encode(np.random.default_rng(0).uniform(-400, 400, (140_000, 3)))


def edit_coarse_graph(serialized, edit):
    parts = safetensors.numpy.load(serialized[1:])
    model = onnx.load_from_string(parts["sketch"].tobytes())
    edit(model.graph)
    return serialized[:1] + safetensors.numpy.save(
        parts | {"sketch": np.frombuffer(model.SerializeToString(), np.uint8)}
    )


def test_deserialize_rejects_invalid_compressor(synthetic_map):
    def add_forbidden_operator(graph):
        graph.node.append(onnx.helper.make_node("Cos", ["features"], ["unused"]))

    def use_external_data(graph):
        graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
        graph.initializer[0].external_data.add(key="location", value="weights.bin")

    def add_oversized_node(graph):
        for name, size in (("tall", (5000, 1)), ("wide", (1, 5000))):
            graph.initializer.append(onnx.numpy_helper.from_array(np.ones(size, np.float32), name))
        graph.node.append(onnx.helper.make_node("Add", ["tall", "wide"], ["unused"]))

    deserialize_compressor(edit_coarse_graph(synthetic_map.compressor, lambda _: None))
    invalid = [
        edit_coarse_graph(synthetic_map.compressor, edit)
        for edit in (add_forbidden_operator, use_external_data, add_oversized_node)
    ]
    for content in (*invalid, b"", synthetic_map.compressor[:-9]):
        with pytest.raises(InvalidInput, match="damaged"):
            deserialize_compressor(content)
    with pytest.raises(InvalidInput, match="upgrade"):
        deserialize_compressor(b"\2" + synthetic_map.compressor[1:])


def test_graphs_support_gpu_style_padding(synthetic_map, codec):
    config, graphs = deserialize_compressor(synthetic_map.compressor)
    _, values = build_encoder_inputs(generate_cloud(0.02).xyz, config)
    for name in ("encoder", "sketch", "detail"):
        # The engine compares its first padded output with the unpadded one.
        values = PaddedDenseEngine("onnx-cpu", graphs[name], EngineConfig())(values)
        values = {key: array[:100] for key, array in values.items()}
    assert values["offsets"].shape == (100, config.points_per_code, 3)


def test_bundled_model_is_within_size_limits(voloc_model, synthetic_map):
    assert len(synthetic_map.compressor) < MAX_COMPRESSOR_BYTES
    assert sum(path.stat().st_size for path in voloc_model.path.rglob("*.*")) < 4e6


def test_compressor_needs_fewer_bytes_than_depoco_at_similar_error(voloc_model, loaded_model, depoco_model, kitti):
    xyz, measurements = next(open_sequence(kitti / "sequences/00").iter_submaps()).read_points(), []
    xyz = xyz[np.abs(xyz[:, :2]).max(axis=1) < 20]
    for in_memory_map in (
        InMemoryMap(depoco_model, LOCATE.load_model(depoco_model, EngineConfig())),
        InMemoryMap(voloc_model, loaded_model),
    ):
        in_memory_map.add_submap("submap", np.eye(4), Cloud(xyz))
        measurements.append(
            (
                len(in_memory_map.submaps["submap"][1]),
                compute_chamfer_distance(xyz, in_memory_map.decode_submap("submap")),
            )
        )
    (depoco_bytes, depoco_error_m), (voloc_bytes, voloc_error_m) = measurements
    # A wrong layer or kernel point order gives 0.11 m or more.
    assert PUBLISHED_DEPOCO_ERROR_M - 0.014 < depoco_error_m < PUBLISHED_DEPOCO_ERROR_M + 0.006
    assert voloc_bytes < 0.6 * depoco_bytes and voloc_error_m < 1.05 * depoco_error_m


def test_locate_works_on_map_of_another_compressor(voloc_model, loaded_model, depoco_model):
    depoco_map = InMemoryMap(depoco_model, LOCATE.load_model(depoco_model, EngineConfig()))
    voloc_map = InMemoryMap(voloc_model, loaded_model, depoco_map.compressor)
    for seed in range(2):
        depoco_map.add_submap(str(seed), np.eye(4), generate_cloud(0.5, seed))
        pose, codes, _ = depoco_map.submaps[str(seed)]
        voloc_map.put_encoded_submap(str(seed), pose, codes)
    result = voloc_map.locate(generate_cloud(0.5, 1), LocateOptions(descriptor="both"))
    assert result.located and result.matches[0]["submap"] == "1"
    with pytest.raises(InvalidInput, match="no aggregator"):
        depoco_map.locate(generate_cloud(0.5), LocateOptions(descriptor="learnt"))


def test_import_rejects_invalid_checkpoint(data, tmp_path):
    from pointserve_placerec.training import import_checkpoint

    for name in ("enc_best.pth", "dec_best.pth"):
        shutil.copy(data / "reference/depoco_e1/dec_best.pth", tmp_path / name)
    with pytest.raises(InvalidInput, match="e0 to e3"):
        import_checkpoint(tmp_path / "dec_best.pth", tmp_path / "model")


def test_chunked_encoding_matches_unchunked(codec, monkeypatch):
    monkeypatch.setattr("pointserve_placerec.compressor.inputs.CHUNK_CODE_COUNT", 300)
    _, inputs = build_encoder_inputs(generate_cloud(0.3).xyz, codec.config)
    chunk_features = [codec.encoder(chunk)["features"] for chunk in iter_input_chunks(inputs)]
    assert len(chunk_features) > 2
    np.testing.assert_allclose(np.concatenate(chunk_features), codec.encoder(inputs)["features"], atol=1e-5)
