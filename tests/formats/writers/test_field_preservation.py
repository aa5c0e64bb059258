"""Outputs preserve the input's fields through any sequence of formats and runs."""

import io
import itertools
import struct

import laspy
import numpy as np
import pytest
import trimesh

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud, read_file
from pointserve.formats.columns import load_input_columns
from pointserve.formats.structured_arrays import pack_records
from pointserve.formats.writers import pcd, ply
from pointserve.task import INFER, InferArguments
from pointserve_gateway.backends.triton import codec
from pointserve_segmentation.task import SEGMENT
from tests.formats.results import COLOURS, encode_output, make_result
from tests.formats.samples import encode_npy, serialize_las

POINT_COUNT, GRID_SHAPE, VIEWPOINT = 60, (4, 15), (2.0, -1.0, 1.73, 0.965926, 0.0, 0.0, 0.258819)
RNG = np.random.default_rng(0)
AXES = dict(zip("xyz", RNG.uniform(0, 9, (3, POINT_COUNT)).astype("f4"), strict=True))
RGB = RNG.integers(256, size=(POINT_COUNT, 3), dtype="u1")
FIELDS = {
    "Reflectivity": RNG.integers(256, size=POINT_COUNT, dtype="u2"),
    "ring": RNG.integers(64, size=POINT_COUNT, dtype="u1"),
    "t": RNG.integers(2**63, 2**64, POINT_COUNT, "u8"),
    "Offsets": RNG.integers(-(2**62), 2**62, (POINT_COUNT, 2), "i8"),
    "index": np.arange(POINT_COUNT) - 5,
    "timestamp": 1.7e9 + RNG.random(POINT_COUNT),
    "normal_x": RNG.random(POINT_COUNT, "f4"),
    "FPFH": RNG.random((POINT_COUNT, 33), "f4"),
    "label": RNG.integers(2**32, size=POINT_COUNT, dtype="u4"),
    "original_label": RNG.integers(9, size=POINT_COUNT, dtype="i1"),
    "scalar_Confidence": RNG.random(POINT_COUNT),
    "instance_ids": RNG.integers(9, size=POINT_COUNT, dtype="i2"),
    "classification": RNG.integers(9, size=POINT_COUNT, dtype="u1"),
    "user_data": RNG.random(POINT_COUNT, "f4"),
    "a_name_that_exceeds_the_las_limit_1": RNG.random(POINT_COUNT, "f4"),
    "a_name_that_exceeds_the_las_limit_2": RNG.random(POINT_COUNT, "f4"),
}
INPUT_PCD = pcd.encode_pcd(AXES | {"rgb": pcd.pack_rgb(RGB)} | FIELDS, ["surveyed in C:\\data"], GRID_SHAPE, VIEWPOINT)


def write_all_predictions(output_format, content):
    result = make_result(cloud := read_cloud(content), instances=3)
    result.arrays["confidence"] = np.full(len(cloud), 0.5, np.float32)
    return encode_output(output_format, cloud, result)


def get_header_values(content, key):
    return next(line.split()[1:] for line in content.decode("latin-1").splitlines() if line.startswith(key))


@pytest.mark.parametrize("formats", list(itertools.product(["ply", "pcd", "laz"], repeat=2)), ids="-".join)
def test_fields_and_organisation_survive_repeated_runs(formats):
    content, field_names = INPUT_PCD, []
    for output_format in formats * 3:
        cloud = read_cloud(content := write_all_predictions(output_format, content))
        columns = load_input_columns(cloud)
        for name, expected in FIELDS.items():
            assert columns[name].dtype == expected.dtype and np.array_equal(columns[name], expected), (
                output_format,
                name,
            )
        assert (cloud.grid_shape, cloud.viewpoint) == (GRID_SHAPE, VIEWPOINT) and np.array_equal(cloud.rgb, RGB)
        assert np.array_equal(cloud.fields["label"], make_result(cloud).labels)
        field_names.append(sorted(name.split(" ")[0] for name in cloud.fields))
    assert field_names[2:4] == field_names[4:]


@pytest.mark.parametrize("output_format", ["ply", "pcd", "las"])
def test_rerun_replaces_earlier_predictions(output_format):
    content = pcd.encode_pcd(AXES)
    assert encode_output(output_format, read_cloud(write_all_predictions(output_format, content))) == encode_output(
        output_format, read_cloud(content)
    )


def test_pcd_header_keeps_names_types_and_counts():
    output = encode_output("pcd", read_cloud(INPUT_PCD))
    layout = list(zip(*(get_header_values(output, key) for key in ("FIELDS", "TYPE", "SIZE", "COUNT")), strict=True))
    assert {("FPFH", "F", "4", "33"), ("t", "U", "8", "1"), ("Reflectivity", "U", "2", "1")} <= set(layout)
    assert {("original_label_2", "U", "4", "1"), ("original_rgb", "F", "4", "1")} <= set(layout)
    assert b"WIDTH 15\nHEIGHT 4\nVIEWPOINT 2 -1 1.73 0.965926 0 0 0.258819\n" in output
    assert b"# surveyed in C:\\data\n" in output
    doubles = pcd.encode_pcd({axis: values.astype(float) for axis, values in AXES.items()})
    assert get_header_values(encode_output("pcd", read_cloud(doubles)), "SIZE")[:3] == ["8"] * 3


def test_ply_has_standard_types_and_trimesh_reads_it():
    content = encode_output("ply", read_cloud(INPUT_PCD))
    vertices = trimesh.load(io.BytesIO(content), "ply").metadata["_ply_raw"]["vertex"]["data"]
    assert b"int64 " not in content and b"obj_info num_rows 4\nobj_info num_cols 15\n" in content
    assert np.array_equal(vertices["t_high"].astype("u8") << 32 | vertices["t_low"], FIELDS["t"])
    assert np.array_equal(vertices["index"], FIELDS["index"])
    assert np.array_equal(vertices["FPFH_32"], FIELDS["FPFH"][:, 32])


def test_edited_predictions_are_kept_as_input_fields():
    las = laspy.read(encode_output("las", read_cloud(INPUT_PCD)))
    las.classification = np.full(POINT_COUNT, 9)
    output = laspy.read(encode_output("las", read_cloud(serialize_las(las))))
    assert (output.original_classification_2 == 9).all()
    assert np.array_equal(output.original_classification, FIELDS["classification"])
    edited = encode_output("ply", read_cloud(pcd.encode_pcd(AXES)))[:-4] + struct.pack("<i", 77)
    assert read_cloud(encode_output("ply", read_cloud(edited))).fields["original_label"][-1] == 77


@pytest.mark.parametrize("output_format", ["ply", "pcd"])
def test_class_colours_are_not_read_back_as_scanned_colours(output_format):
    assert read_cloud(encode_output(output_format, read_cloud(pcd.encode_pcd(AXES)))).rgb is None
    splat = read_cloud(ply.encode_ply(AXES | {f"f_dc_{i}": RNG.normal(size=POINT_COUNT) for i in range(3)}))
    assert np.array_equal(read_cloud(encode_output(output_format, splat)).rgb, splat.rgb)


@pytest.mark.parametrize("output_format", ["ply", "pcd", "las"])
def test_every_column_of_an_array_is_kept(output_format):
    rows = RNG.random((POINT_COUNT, 5))
    columns = load_input_columns(read_cloud(encode_output(output_format, read_cloud(encode_npy(rows)))))
    assert np.array_equal(np.column_stack([columns["intensity"], columns["column5"]]), rows[:, 3:])


def test_las_rejects_more_fields_than_it_can_describe():
    with pytest.raises(InvalidInput, match="353 extra dimensions"):
        encode_output("las", read_cloud(pcd.encode_pcd(AXES | {"shot": np.zeros((POINT_COUNT, 352), "f4")})))


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_keeps_polygons_face_properties_and_other_elements(encoding):
    def encode_rows(encoding, rows):
        if encoding == "ascii":
            return "".join(" ".join(map(str, values)) + "\n" for _, *values in rows).encode()
        return b"".join(struct.pack("<>"["big" in encoding] + codes, *values) for codes, *values in rows)

    element_header = (
        "element face 2\nproperty list uchar int vertex_indices\nproperty uchar red\nproperty float Quality\n"
        "element Edge 1\nproperty short vertex1\nproperty short vertex2\nend_header\n"
    )
    header = f"ply\nformat {encoding} 1.0\ncomment TextureFile Wall.png\nobj_info scanner 7\nelement vertex 5\n"
    header += "property float X\nproperty float Y\nproperty float Z\n" + element_header
    vertices = [("3f", i, i % 2, 0) for i in range(5)]
    others = [("B4iBf", 4, 0, 1, 2, 3, 9, 0.5), ("B3iBf", 3, 2, 3, 4, 8, 0.25), ("2h", 0, 4)]
    output = encode_output("ply", read_cloud(header.encode() + encode_rows(encoding, vertices + others)))
    assert element_header.replace(" red", " original_red").encode() in output
    assert b"comment TextureFile Wall.png\n" in output and b"obj_info scanner 7\n" in output
    assert output.endswith(encode_rows("binary_little_endian", others))
    assert read_cloud(output).fields["red"][1] == COLOURS[0][0] and encode_output("ply", read_cloud(output)) == output


@pytest.mark.parametrize(
    "value", ["[", "7", '"a"', "[[]]", '{"x":1}', '{"w":{"names":["x"],"dtype":"int64"}}', "1e999"]
)
def test_invalid_metadata_is_ignored(value):
    keys = "crs", "units", "height_units", "up", "viewpoint", "grid_shape", "checksums", "columns"
    cloud = read_cloud(ply.encode_ply(AXES, [f"pointserve {key} {value}" for key in keys]))
    assert (cloud.crs, cloud.units, cloud.up, cloud.viewpoint, cloud.grid_shape) == (None,) * 5
    assert np.array_equal(read_cloud(encode_output("ply", cloud)).xyz, cloud.xyz)


def test_viewpoint_is_none_for_identity_and_survives_triton_codec():
    assert read_cloud(pcd.encode_pcd(AXES)).viewpoint is None
    cloud = Cloud(np.zeros((1, 3)), viewpoint=VIEWPOINT)
    header, body = codec.serialize_arguments(INFER, InferArguments(cloud, SEGMENT.options())).encode_inline()
    received_viewpoints = []

    def call_method(method, arguments):
        received_viewpoints.append(arguments.cloud.viewpoint)
        return make_result(arguments.cloud)

    codec.handle_call(SEGMENT, codec.decode_header(header), body, call_method)
    assert received_viewpoints == [VIEWPOINT]


def test_text_and_numpy_inputs_keep_names_and_organisation():
    assert b" ScanAngle " in encode_output("pcd", read_cloud(b"X,Y,Z,ScanAngle\n1,2,3,4.5\n", "a.csv"))
    output = encode_output("pcd", read_cloud(encode_npy(pack_records(AXES | FIELDS).reshape(GRID_SHAPE))))
    assert np.array_equal(load_input_columns(read_cloud(output))["FPFH"], FIELDS["FPFH"])
    assert read_cloud(output).grid_shape == read_cloud(encode_npy(np.ones((*GRID_SHAPE, 3)))).grid_shape == GRID_SHAPE


@pytest.mark.parametrize(
    ("name", "expected"), [("row_step_whole_cloud.mcap", (64, 271)), ("pdal_1.2-with-color.ptx", (15, 71))]
)
def test_bags_and_ptx_keep_their_organisation(data, name, expected):
    assert read_cloud(encode_output("pcd", read_file(data / "cases" / name))).grid_shape == expected
