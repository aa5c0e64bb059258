"""One scene, stored in many coordinate reference systems, reaches every task in the same local metres."""

import struct

import laspy
import numpy as np
import pyproj
import pytest
from scipy.spatial.distance import pdist

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud, read_file
from pointserve.geometry.coordinate_frame import estimate_centre, resolve_declared_frame
from pointserve.indoor.alignment import estimate_alignment as survey_room
from tests.formats.samples import build_las, serialize_las

LOCAL_XYZ = np.random.default_rng(0).uniform((-40, -40, 0), (40, 40, 10), (200, 3))
# Point accuracy of the bundled model on one SemanticKITTI scan, stored in each of these files.
RECORDED_ACCURACY = {
    "utm_control": 0.761,
    "stateplane_epsg_only": 0.731,
    "utm_vertical_epsg_feet": 0.762,
    "geocentric": 0.764,
    "web_mercator": 0.744,
    "vertical_foot_factor_one": 0.745,
}
ACCURACY_TOLERANCE = 0.03


def project_scene(crs, longitude, latitude, height_unit_m):
    """Return `LOCAL_XYZ`, taken as east, north and up around (`longitude`, `latitude`), in `crs`."""
    local = f"+proj=tmerc +lon_0={longitude} +lat_0={latitude} +ellps=GRS80"
    if (crs := pyproj.CRS(crs)).is_geocentric:
        return np.column_stack(pyproj.Transformer.from_crs(pyproj.CRS(local).to_3d(), crs).transform(*LOCAL_XYZ.T))
    x, y = pyproj.Transformer.from_crs(local, crs.to_2d(), always_xy=True).transform(*LOCAL_XYZ.T[:2])
    return np.column_stack([x, y, LOCAL_XYZ[:, 2] / height_unit_m])


def write_las(xyz, wkt=None, keys=None):
    header = laspy.LasHeader(point_format=1, version="1.4")
    header.offsets, header.scales = xyz.min(axis=0), np.ptp(xyz, axis=0) / 1e8
    if wkt:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    if keys:
        values = [1, 1, 0, len(keys), *(value for key, code in keys.items() for value in (key, 0, 1, code))]
        header.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", struct.pack(f"<{len(values)}H", *values)))
    las = laspy.LasData(header)
    las.x, las.y, las.z = xyz.T
    return serialize_las(las)


def convert_to_metres(cloud, units=None):
    centre = estimate_centre(cloud.xyz)
    return (cloud.xyz - centre) @ resolve_declared_frame(cloud, units, None).compute_transform(centre).T


def assert_is_local_scene(xyz):
    assert np.allclose(pdist(xyz), pdist(LOCAL_XYZ), rtol=0.005)
    assert np.allclose(xyz[:, 2] - xyz[0, 2], LOCAL_XYZ[:, 2] - LOCAL_XYZ[0, 2], atol=0.01)


@pytest.mark.parametrize("wkt_version", ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"])
@pytest.mark.parametrize(
    ("crs", "longitude", "latitude", "height_unit_m"),
    [
        ("EPSG:32618", -74, 41, 1),
        ("EPSG:2263", -74, 41, 0.3048),
        ("EPSG:2263+5703", -74, 41, 1),
        ("EPSG:26918+6360", -74, 41, 0.3048),
        ("EPSG:3857", 10, 60, 1),
        ("EPSG:3857+6360", -150, 65, 0.3048),
        ("EPSG:6933", 10, 60, 1),  # equal-area: x and y have different scales
        ("EPSG:2180", 19, 52, 1),  # its first axis is northing
        ("EPSG:30200", -61.3, 10.5, 0.201166195),  # links
        ("EPSG:4326", 8, 49, 1),
        ("EPSG:4807", 2, 48, 1),  # grads
        ("EPSG:4269+6360", -74, 41, 0.3048),
    ],
)
def test_wkt_gives_local_metres(crs, longitude, latitude, height_unit_m, wkt_version):
    content = write_las(project_scene(crs, longitude, latitude, height_unit_m), pyproj.CRS(crs).to_wkt(wkt_version))
    assert_is_local_scene(convert_to_metres(read_cloud(content)))


@pytest.mark.parametrize(
    ("keys", "crs", "height_unit_m"),
    [
        ({3072: 2263}, 2263, 0.3048),
        ({1024: 1, 3072: 26918, 3076: 9001, 4096: 6360}, 26918, 0.3048),
        ({1024: 1, 3072: 26918, 4096: 5703, 4099: 9003}, 26918, 0.3048),
        ({1024: 1, 3072: 32118, 3076: 9003}, 2263, 0.3048),
        ({1024: 1, 3072: 32767, 3076: 9003, 4096: 5703}, 2263, 1),
        ({1024: 1, 3072: 3857}, 3857, 1),
        ({1024: 2, 2048: 4326}, 4326, 1),
        ({1024: 2, 2048: 32767, 4099: 9002}, 4326, 0.3048),
        ({1024: 3, 2048: 4326}, 4978, 1),
        ({1024: 3, 2048: 4978}, 4978, 1),
    ],
)
def test_geotiff_keys_give_local_metres(keys, crs, height_unit_m):
    assert_is_local_scene(
        convert_to_metres(read_cloud(write_las(project_scene(crs, -74, 41, height_unit_m), keys=keys)))
    )


@pytest.mark.parametrize(("crs", "declared"), [(2263, "EPSG:2263+5703"), (2263, "EPSG:32118"), (4326, "EPSG:4326")])
def test_units_option_overrides_vertical_unit(crs, declared):
    cloud = read_cloud(write_las(project_scene(crs, -74, 41, 0.3048), pyproj.CRS(declared).to_wkt()))
    assert_is_local_scene(convert_to_metres(cloud, "ft"))


@pytest.mark.parametrize("crs", [32618, 4978])
def test_local_coordinates_under_a_crs_are_not_converted(crs):
    assert_is_local_scene(convert_to_metres(read_cloud(write_las(LOCAL_XYZ, pyproj.CRS(crs).to_wkt()))))


def test_degrees_crs_with_metre_values_needs_units_option():
    cloud = read_cloud(serialize_las(build_las(LOCAL_XYZ + 5e5, wkt=pyproj.CRS(4326).to_wkt())))
    with pytest.raises(InvalidInput, match="not a longitude and a latitude"):
        convert_to_metres(cloud)
    assert_is_local_scene(convert_to_metres(cloud, "m"))


@pytest.mark.parametrize("name", RECORDED_ACCURACY)
def test_georeferenced_scan_is_segmented_in_any_crs(data, kitti, starter, segment, name):
    cloud = read_file(data / f"cases/{name}.laz")
    result = segment(cloud)
    true_ids = np.fromfile(kitti / "sequences/08/labels/000000.label", "<u4") & 0xFFFF
    true_ids[true_ids == 252] = 10  # moving cars
    is_scored = np.isin(true_ids, starter.card.label_ids)
    accuracy = np.mean(np.take(starter.card.label_ids, result.labels)[is_scored] == true_ids[is_scored])
    assert accuracy >= RECORDED_ACCURACY[name] - ACCURACY_TOLERANCE
    assert np.array_equal(segment(cloud, **result.settings).labels, result.labels)


def test_indoor_scene_in_degrees_is_converted_to_metres(data):
    cloud = read_file(data / "cases/room_degrees.laz")
    expected_xyz = survey_room(cloud).align_points(cloud)
    assert 3 < np.ptp(expected_xyz[:, 0]) < 10 and 3 < np.ptp(expected_xyz[:, 1]) < 10
    assert np.array_equal(survey_room(Cloud(cloud.xyz), "degrees").align_points(cloud), expected_xyz)


def test_e57_crs_is_read(data):
    assert pyproj.CRS(read_file(data / "cases/crs.e57").crs).to_epsg() == 25832
