import io
import json

import laspy
import numpy as np
import pytest
import trimesh
from PIL import Image

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud, read_file
from pointserve.formats.colours import find_rgb
from pointserve.models.palette import NO_INSTANCE_COLOUR, UNLABELLED_COLOUR, make_distinct_colour
from pointserve.result import Result
from pointserve_gateway.rest.inference import MAX_RESULT_HEADER_BYTES, encode_result_header
from tests.formats.results import CARD, CLASSES, COLOURS, encode_output, make_result

RNG = np.random.default_rng(0)
MAP_XYZ = RNG.uniform(0, 30, (400, 3)) + np.array([500_000, 5_000_000, 100])


@pytest.mark.parametrize("output_format", ["ply", "pcd", "las", "laz"])
def test_output_keeps_point_order_and_precision(output_format):
    cloud = Cloud(np.where(np.arange(400)[:, None] == 7, np.nan, MAP_XYZ), RNG.random(400, np.float32))
    decoded = read_cloud(encode_output(output_format, cloud), f"a.{output_format}")
    assert np.allclose(decoded.xyz, cloud.xyz, rtol=0, atol=1e-7, equal_nan=True)
    assert np.array_equal(decoded.fields["label"], make_result(cloud).labels)
    assert np.array_equal(decoded.fields.get("original_intensity", decoded.intensity), cloud.intensity)


@pytest.mark.parametrize("output_format", ["ply", "pcd"])
def test_colour_is_by_instance_or_else_by_class(output_format):
    cloud, prompt = Cloud(MAP_XYZ), ["крышка", "a\nend_header\nDATA ascii", "c"]
    for result, expected in [
        (make_result(cloud), [UNLABELLED_COLOUR, *COLOURS]),
        (make_result(cloud, prompt), [UNLABELLED_COLOUR, *map(make_distinct_colour, range(3))]),
        (make_result(cloud, instances=7), [NO_INSTANCE_COLOUR, *map(make_distinct_colour, range(7))]),
    ]:
        assert np.array_equal(
            find_rgb(read_cloud(encode_output(output_format, cloud, result)).fields)[: len(expected)], expected
        )


def test_pcd_uses_float32_when_precise_enough():
    assert b"SIZE 4 4 4 4 4\nTYPE F F F F I" in encode_output("pcd", Cloud(MAP_XYZ - MAP_XYZ[0]))


def test_ply_output_keeps_faces():
    sphere = trimesh.creation.icosphere(1)
    decoded = trimesh.load(
        io.BytesIO(encode_output("ply", Cloud(sphere.vertices, faces=sphere.faces))), "ply", process=False
    )
    assert np.array_equal(decoded.faces, sphere.faces) and tuple(decoded.visual.vertex_colors[1, :3]) == COLOURS[0]


def test_label_output_has_instances_in_high_bits():
    words = np.frombuffer(encode_output("label", cloud := Cloud(MAP_XYZ), make_result(cloud, instances=2)), "<u2")
    assert words[:8].tolist() == [0, 0, 1, 1, 2, 2, 3, 0]


@pytest.mark.parametrize("name", ["las12_utm.las", "las12_degrees.las", "laz14.copc.laz"])
@pytest.mark.parametrize("output_format", ["las", "laz"])
def test_las_keeps_every_field_and_the_crs_through_two_runs(data, name, output_format):
    before = laspy.read(data / "formats" / name)
    first_output = encode_output(output_format, read_file(data / "formats" / name))
    after = laspy.read(encode_output(output_format, read_cloud(first_output)))
    for field in before.point_format.dimension_names:
        assert np.array_equal(after[f"original_{field}" if field == "classification" else field], before[field]), field
    assert np.array_equal(after.xyz, before.xyz) and after.header.version == before.header.version
    old, new = ([vlr.record_data_bytes() for vlr in las.vlrs.get_by_id("LASF_Projection")] for las in (before, after))
    assert old == new != [] and not after.vlrs.get_by_id("copc")
    road_code = 11 if before.point_format.id >= 6 else 2
    assert list(after.classification[:4]) == [1, road_code, 6, 1] and list(after.label[:4]) == [-1, 0, 1, 2]
    assert [json.loads(vlr.record_data)["classes"] for vlr in after.vlrs.get_by_id("pointserve")] == [CLASSES]


def test_las_from_another_format_keeps_its_fields():
    names = "ring", "nor:x", "gps_time", "label", "classification", "user_data", "withheld", "длина" * 9
    fields = {name: RNG.random(400) for name in names}
    xyz = np.where(np.arange(400)[:, None] == 7, np.inf, MAP_XYZ)
    las = laspy.read(encode_output("las", Cloud(xyz, fields=fields, rgb=np.full((400, 3), 255, np.uint8))))
    for name in names[:-1]:
        assert np.array_equal(las[name if name in names[:3] else f"original_{name}"], fields[name])
    assert np.flatnonzero(las.withheld).tolist() == [7] and (las.red == 65535).all()
    with pytest.raises(InvalidInput, match="LAS cannot hold"):
        encode_output("las", Cloud(MAP_XYZ * 1e9))


def test_png_shows_upright_cloud_and_legend():
    xyz = RNG.uniform(0, [1, 6, 1], (20_000, 3))
    result = Result("a", {"labels": np.int16(xyz[:, 1] > 3)}, {"classes": CLASSES, "settings": {"up": "y"}})
    red, green, blue = np.asarray(Image.open(io.BytesIO(encode_output("png", Cloud(xyz), result)))).transpose(2, 0, 1)
    low, high = (red > 90) & (green == 0), (green > 90) & (red == 0)
    assert np.nonzero(high[:, :1000])[0].mean() < np.nonzero(low[:, :1000])[0].mean() - 100
    assert low[:, 1000:].any() and high[:, 1000:].any() and not ((blue > 90) & (red == 0)).any()


@pytest.mark.parametrize("xyz", [np.ones((1, 3)), np.vstack([MAP_XYZ, [[1e300, 0, 0], [np.nan] * 3]])])
def test_png_renders_degenerate_clouds(xyz):
    cloud = Cloud(xyz, faces=np.zeros((1, 3), np.int32))
    assert Image.open(io.BytesIO(encode_output("png", cloud, make_result(cloud, instances=99)))).size == (1280, 800)


def test_result_header_size_is_limited():
    result = make_result(Cloud(MAP_XYZ), ["крышка", "b", "c"], instances=300)
    result.details |= {"views": ["x" * 10**5], "settings": {"up": "y"}}
    header = encode_result_header(result, CARD)
    assert len(header) < MAX_RESULT_HEADER_BYTES and header.isascii()
    expected = {"model": "a", "classes": result.classes, "settings": {"up": "y"}, "warnings": []}
    assert json.loads(header) == expected | {"omitted": ["views", "instances"]}
