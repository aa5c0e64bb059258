"""LAS and LAZ, as laspy writes them and as the ASPRS specification describes them."""

import io
import json
import struct

import laspy
import numpy as np
import pyproj
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import read_cloud, read_file
from tests.formats.results import encode_output, make_result
from tests.formats.samples import METRE_WKT, build_las, serialize_las

XYZ, ORIGIN = np.random.default_rng(0).uniform(0, 50, (300, 3)).round(3), (500_000, 5_000_000, 0)
DEGREE_WKT = 'GEOGCS["WGS 84",DATUM["D",SPHEROID["S",6378137,298.2]],UNIT["degree",0.01745]]'
FOOT_WKT = f'PROJCS["State plane",{DEGREE_WKT},PROJECTION["P"],UNIT["US survey foot",0.304800609601219]]'
DATUM = 'DATUM["D",ELLIPSOID["S",6378137,298.2,LENGTHUNIT["metre",1]]]'
FOOT_WKT2 = METRE_WKT.replace('"metre",1', '"foot",0.3048')


def patch_bytes(content, layout, offset, *values):
    struct.pack_into(layout, content := bytearray(content), offset, *values)
    return bytes(content)


def round_trip_las(content, output_format="las"):
    return laspy.read(encode_output(output_format, read_cloud(content)))


def get_descriptors(las):
    return {descriptor.format_name(): descriptor for descriptor in las.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs}


@pytest.mark.parametrize("output_format", ["las", "laz"])
@pytest.mark.parametrize(
    ("version", "point_format"),
    [
        ("1.1", 0),
        ("1.1", 1),
        ("1.2", 2),
        ("1.2", 3),
        ("1.3", 4),
        ("1.3", 5),
        ("1.5", 6),
        *(("1.4", i) for i in (1, 6, 7, 8, 9, 10)),
    ],
)
def test_round_trip_keeps_precision_fields_and_flags(version, point_format, output_format):
    xyz = np.tile(XYZ, (200 if point_format in (3, 7) else 1, 1))  # more than one chunk
    las = build_las(xyz, point_format, version=version, origin=ORIGIN)
    las.synthetic, las.key_point = np.arange(len(xyz)) % 2, np.arange(len(xyz)) % 3 == 0
    cloud = read_cloud(serialize_las(las, output_format == "laz"))
    assert np.abs(cloud.xyz - xyz - ORIGIN).max() < 1e-6
    assert np.array_equal(cloud.fields["classification"], np.arange(len(xyz)) % 20)
    assert (cloud.fields["height"] == 1.5).all() and cloud.rgb is None
    output = laspy.read(encode_output(output_format, cloud))
    assert (str(output.header.version), output.point_format.id) == (version, point_format)
    assert all(np.array_equal(output[name], las[name]) for name in ("X", "Z", "Height", "synthetic", "key_point"))


@pytest.mark.parametrize(
    ("wkt", "units"),
    [
        (METRE_WKT, ("m", None, "z")),
        (FOOT_WKT, ("ft", None, "z")),
        (DEGREE_WKT, ("degrees", None, "z")),
        (f'GEODCRS["W",{DATUM},CS[ellipsoidal,2],ANGLEUNIT["degree",0.01745]]', ("degrees", None, "z")),
        (f'COMPOUNDCRS["both",{METRE_WKT},VERTCRS["V",LENGTHUNIT["foot",0.3048]]]', ("m", "ft", "z")),
        (f'BOUNDCRS[SOURCECRS[{FOOT_WKT2}],TARGETCRS[GEOGCRS["W",{DATUM}]]]', ("ft", None, "z")),
        ('GEOCCS["centred on the Earth",UNIT["metre",1]]', ("m", None, "z")),  # malformed: it has no datum
        (pyproj.CRS(4978).to_wkt(), ("m", None, None)),
        ("", (None, None, None)),
    ],
)
def test_wkt_sets_units(wkt, units):
    cloud = read_cloud(serialize_las(build_las(XYZ, wkt=wkt)))
    assert (cloud.units, cloud.height_units, cloud.up) == units


def test_geotiff_keys_set_units(data):
    units = [read_file(data / f"formats/las12_{name}.las").units for name in ("utm", "degrees", "8bit_colour")]
    assert units == ["m", "degrees", None]


@pytest.mark.parametrize(("is_wkt", "units"), [(True, "m"), (False, "ft")])
def test_header_flag_selects_wkt_or_geotiff_keys(is_wkt, units):
    las, keys = build_las(XYZ, 1, version="1.4"), struct.pack("<12H", 1, 1, 0, 2, 1024, 0, 1, 1, 3076, 0, 1, 9002)
    las.vlrs.extend([WktCoordinateSystemVlr(METRE_WKT), laspy.VLR("LASF_Projection", 34735, "", keys)])
    las.header.global_encoding.wkt = is_wkt
    assert read_cloud(serialize_las(las)).units == units


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_point_is_nan_and_written_back_unchanged(point_format):
    las = build_las(XYZ, point_format)
    las.withheld = np.arange(300) == 7
    cloud = read_cloud(serialize_las(las))
    assert np.flatnonzero(np.isnan(cloud.xyz).all(axis=1)).tolist() == [7] and "withheld" in cloud.warnings[0]
    output = laspy.read(encode_output("las", cloud))
    assert np.array_equal(output.xyz, las.xyz) and (output.withheld[7], output.classification[7]) == (1, 7)
    las.withheld = np.ones(300, bool)
    assert np.isfinite(read_cloud(serialize_las(las)).xyz).all()


def test_legacy_point_count_takes_precedence():
    assert (
        len(
            read_cloud(
                patch_bytes(patch_bytes(serialize_las(build_las(XYZ, 1, version="1.4")), "<Q", 247, 0), "<I", 107, 300)
            )
        )
        == 300
    )


@pytest.mark.parametrize(
    ("patch", "cause"),
    [(("<Q", 247, 301), "truncated"), (("<d", 131, 0), "scale"), (("<d", 155, np.nan), "scale")],
    ids=["points overlap the EVLRs", "no scale", "no offset"],
)
def test_invalid_header_is_rejected(patch, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_cloud(patch_bytes(serialize_las(build_las(XYZ)), *patch))


def test_laz_decompressed_size_is_limited():
    with pytest.raises(TooLarge, match="bytes"):
        read_cloud(patch_bytes(serialize_las(build_las(XYZ), compress=True), "<Q", 247, 15_000_000))


def test_no_data_is_read_as_nan_and_keeps_descriptor():
    las = build_las(XYZ)
    las.points.array["Height"][5] = -9999
    assert np.flatnonzero(np.isnan(read_cloud(serialize_las(las)).fields["height"])).tolist() == [5]
    descriptors = get_descriptors(round_trip_las(serialize_las(las)))
    assert descriptors["Height"].no_data == [-9999] and descriptors["Height"].scale == [0.5]
    assert descriptors["label"].options == 0  # no minimum or maximum is declared


@pytest.mark.parametrize("size", [1, 2, 3, 40, 300])
def test_undocumented_extra_bytes_are_kept(size):
    las = laspy.create(point_format=1)
    las.x, las.y, las.z = XYZ.T
    unknown = np.random.default_rng(0).integers(256, size=(300, size), dtype=np.uint8)
    records = np.hstack([las.points.array.view(np.uint8).reshape(300, -1), unknown])
    output = round_trip_las(patch_bytes(serialize_las(las)[:227], "<H", 105, 28 + size) + records.tobytes())
    assert np.array_equal(output.points.array.view(np.uint8).reshape(300, -1)[:, 28 : 28 + size], unknown)
    assert get_descriptors(output)["undocumented[0]"].data_type == 0 and list(output.label[:2]) == [-1, 0]


@pytest.mark.parametrize(("minor", "point_format"), [(0, 1), (1, 3), (2, 6)])
def test_version_is_upgraded_to_support_point_format(minor, point_format):
    content = patch_bytes(serialize_las(build_las(XYZ, point_format)), "<B2s", 25, minor, "é".encode())
    output = round_trip_las(patch_bytes(content, "<I", 107, 300))
    assert output.point_format.id == point_format and len(output) == 300 and (output.Height == 1.5).all()


def test_evlrs_and_waveform_offset_are_kept():
    las = build_las(XYZ, 9)
    las.evlrs.append(laspy.VLR("LASF_Spec", 65535, "", b"waves"))
    content = encode_output("laz", read_cloud(serialize_las(las)))
    header = laspy.LasHeader.read_from(io.BytesIO(content), read_evlrs=True)
    assert content[header.start_of_waveform_data_packet_record + 60 :].startswith(b"waves")
    assert header.evlrs[1].string == METRE_WKT


def test_long_class_list_is_written_as_evlr():
    cloud, classes = read_cloud(serialize_las(build_las(XYZ))), [f"class {i}" for i in range(9000)]
    (record,) = laspy.read(encode_output("las", cloud, make_result(cloud, classes))).evlrs.get_by_id("pointserve")
    assert json.loads(record.record_data)["classes"] == classes


def test_invalid_names_and_scales_are_written():
    las = build_las(XYZ)
    las.vlrs.append(laspy.VLR("vendor", 1, "", b""))
    las.evlrs.append(laspy.VLR("other", 1, "described", b"kept"))
    content = serialize_las(las).replace(b"Height", b"He:ght").replace(b"vendor", "vénor".encode())
    content = content.replace(b"described", b"d\xe9scribed").replace(struct.pack("<d", 0.5), struct.pack("<d", np.nan))
    header, rows = read_cloud(encode_output("las", read_cloud(content))).original
    assert (rows["He:ght"] == 3).all() and header.evlrs[1].record_data == b"kept"


@pytest.mark.parametrize(("point_format", "expected"), [(1, [2, 1, 1, 1, 9]), (6, [11, 10, 14, 17, 9])])
def test_class_codes_follow_point_format(point_format, expected):
    cloud = read_cloud(serialize_las(build_las(XYZ, point_format)))
    result = make_result(cloud, ["road", "rail", "wire", "bridge", "water"])
    result.arrays["labels"] = np.arange(300, dtype=np.int16) % 5
    assert list(laspy.read(encode_output("las", cloud, result)).classification[:5]) == expected


def test_second_extra_bytes_record_keeps_names(data):
    cloud = read_file(data / "cases/laspy_append-bug.laz")
    output = laspy.read(encode_output("laz", cloud))
    assert list(output.point_format.extra_dimension_names)[:2] == ["Deviation", "confidence"]
    assert (output.Deviation.dtype, output.confidence.dtype, len(output)) == (np.uint16, np.uint8, 37_805)
    assert np.array_equal(output.Deviation, laspy.read(data / "cases/laspy_append-bug.laz").Deviation)
    assert not output.confidence.any()


@pytest.mark.parametrize("is_extended", [False, True])
def test_appended_extra_bytes_record_keeps_scale_and_no_data(is_extended):
    las = build_las(XYZ)
    las.add_extra_dim(laspy.ExtraBytesParams("Label", "u1", scales=[2.0], offsets=[0], no_data=[255]))
    las.points.array["Label"] = np.arange(300) % 256
    second_descriptor = las.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs.pop()
    (las.evlrs if is_extended else las.vlrs).append(laspy.VLR("LASF_Spec", 4, "", bytes(second_descriptor)))
    with laspy.LasWriter(file := io.BytesIO(), las.header, closefd=False) as writer:
        writer.write_points(las.points)
        writer.write_evlrs(las.evlrs)
    output = round_trip_las(file.getvalue())
    assert list(output.original_Label[:3]) == [0, 2, 4] and (output.Height == 1.5).all()
    assert get_descriptors(output)["original_Label"].no_data == [255]


@pytest.mark.parametrize("output_format", ["las", "laz"])
def test_las_1_3_keeps_its_internal_waveforms(output_format):
    content = serialize_las(build_las(XYZ, 4, version="1.3"))
    record = struct.pack("<2x16sHQ32x", b"LASF_Spec", 65535, 5) + b"waves"
    output = encode_output(
        output_format,
        read_cloud(encode_output(output_format, read_cloud(patch_bytes(content, "<Q", 227, len(content)) + record))),
    )
    header = laspy.read(output).header
    assert output[header.start_of_waveform_data_packet_record :] == record
    assert header.global_encoding.waveform_data_packets_internal


@pytest.mark.parametrize("output_format", ["ply", "pcd"])
def test_las_dimensions_and_crs_survive_another_format(output_format):
    las = build_las(XYZ, wkt=pyproj.CRS("EPSG:26918+6360").to_wkt(pretty=True), origin=ORIGIN)
    rng = np.random.default_rng(0)
    las.red, las.green, las.blue, las.intensity = rng.integers(65536, size=(4, 300))
    las.gps_time, las.return_number, las.withheld = rng.random(300), rng.integers(15, size=300), np.arange(300) == 7
    cloud = read_cloud(serialize_las(las))
    converted = read_cloud(content := encode_output(output_format, cloud))
    assert (converted.crs, converted.units, converted.height_units) == (cloud.crs, "m", "ft")
    assert max(map(len, content[: content.index(b"Height")].splitlines())) < 1000  # RPly's limit is 1,024
    output = laspy.read(encode_output("las", converted))
    assert output.header.parse_crs() == pyproj.CRS("EPSG:26918+6360") and np.abs(output.xyz - las.xyz).max() < 1e-7
    for name in list(las.point_format.dimension_names)[3:]:
        assert np.array_equal(output[f"original_{name}" if name == "classification" else name], las[name]), name
