"""Readers for PLY, PCD, NumPy, raw floats and the compact encoding, and real files of every format."""

import csv

import numpy as np
import pytest

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import list_cloud_files, read_cloud, read_file
from pointserve.formats.structured_arrays import pack_records
from pointserve.formats.writers import pcd, ply
from pointserve.v1 import compact
from pointserve_segmentation.synthetic import generate_street_scan
from tests.formats.samples import SAMPLES, build_pcd_header, encode_npy, encode_text

POINTS = generate_street_scan(0.02)[::9].copy()
TEXT_VARIANTS = {
    "crlf": lambda content: content.replace(b"\n", b"\r\n"),
    "cr": lambda content: content.replace(b"\n", b"\r"),
    "bom": lambda content: b"\xef\xbb\xbf" + content,
    "blank lines": lambda content: content.replace(b"\n", b"\n\n"),
    "upper case": bytes.upper,
    "tabs": lambda content: content.replace(b" ", b"\t"),
    "no last newline": bytes.rstrip,
}


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
def test_ascii_file_is_read_with_any_whitespace_and_case(name, variant):
    assert np.array_equal(read_cloud(TEXT_VARIANTS[variant](SAMPLES[name](POINTS)), name).to_array(), POINTS)


def test_ascii_map_coordinates_keep_precision():
    rows = np.round(POINTS + np.array([494_428.61, 4_877_455.58, 0, 0]), 3)
    for name in ("ascii.ply", "ascii.pcd"):
        assert np.array_equal(read_cloud(SAMPLES[name](rows), name).xyz[:, :2], rows[:, :2])


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_declared_size_is_checked_before_allocation(encoding):
    with pytest.raises(TooLarge, match="4,000,000,000 points"):
        read_cloud(build_pcd_header(encoding, 4 * 10**9) + bytes(64))


def test_pickles_are_not_loaded():
    with pytest.raises(InvalidInput, match="pickled"):
        read_cloud(encode_npy(np.array([{"x": 1}])))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("columns", [3, 4, 5])
@pytest.mark.parametrize("name", ["a.bin", "a.pcd.bin"])
def test_bin_column_count_is_inferred(name, columns, shuffled):
    rows = np.column_stack([generate_street_scan(0.1), np.arange(len(generate_street_scan(0.1))) % 32]).astype("<f4")[
        :9600, :columns
    ]
    rows = np.random.default_rng(0).permutation(rows) if shuffled else rows
    cloud = read_cloud(rows.tobytes(), name)
    assert np.array_equal(cloud.to_array(), rows[:, :4])
    assert bool(cloud.warnings) == (columns != (5 if "pcd" in name else 4))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (generate_street_scan(0.1).astype(">f8").tobytes(), "not little-endian float32"),
        (generate_street_scan(0.1).astype(">f4").tobytes(), "not little-endian float32"),
        (np.random.default_rng(0).bytes(16_000), "not little-endian float32"),
        (encode_text(POINTS)[:1600], "text"),
        (b"LASF" + bytes(156), "LAS"),
        (np.pad(generate_street_scan(0.1), ((0, 0), (0, 2)), constant_values=200).tobytes(), "columns=6"),
    ],
    ids=["big-endian float64", "big-endian", "noise", "text", "las", "six columns"],
)
def test_invalid_bin_is_rejected_with_cause(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_cloud(content, "a.bin")


@pytest.mark.parametrize("intensity", [0, 1, 0.3, 255, None])
@pytest.mark.parametrize("column_count", [3, 4, 5])
@pytest.mark.parametrize("precision", ["float32", "float64", "millimetres", "integers"])
def test_float64_bin_is_detected(precision, column_count, intensity):
    scan = generate_street_scan(0.1)[:9600].astype("<f8")
    rows = np.column_stack([scan, np.arange(len(scan)) % 32])
    rows[:, 3] = rows[:, 3] if intensity is None else intensity
    rounded = {"float32": rows, "millimetres": rows.round(3), "integers": rows.round()}
    rows = rounded.get(precision, rows * (1 + 1e-9 * np.pi))[:, :column_count]
    assert np.array_equal(read_cloud(rows.tobytes(), "a.bin").xyz, rows[:, :3])
    assert np.array_equal(read_cloud(rows[:60].tobytes(), "a.bin", column_count).xyz, rows[:60, :3])
    single = rows.astype("<f4")
    assert np.array_equal(read_cloud(single.tobytes(), "a.bin", column_count).xyz, single[:, :3])


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.ply", "a.pcd"])
@pytest.mark.parametrize("is_filled", [True, False])
def test_filled_reflectivity_is_preferred_to_a_photon_count(name, is_filled):
    reflectivity = (POINTS[:, 3] * 255 * is_filled).astype(np.uint16)
    photon_counts = np.rint(POINTS[:, 3] * 5000)
    columns = dict(zip("xyz", POINTS.T, strict=False)) | {"intensity": photon_counts, "reflectivity": reflectivity}
    writers = {
        "a.csv": lambda: encode_text(np.column_stack([*columns.values()]), ",".join(columns) + "\n", ","),
        "a.npy": lambda: encode_npy(pack_records(columns)),
        "a.ply": lambda: ply.encode_ply(columns),
        "a.pcd": lambda: pcd.encode_pcd(columns, []),
    }
    cloud = read_cloud(writers[name](), name)
    assert np.array_equal(cloud.intensity, reflectivity if is_filled else photon_counts)
    assert np.array_equal(cloud.fields["intensity"], photon_counts)
    assert np.array_equal(cloud.fields["reflectivity"], reflectivity)


def test_every_column_of_an_array_is_kept():
    rows = np.column_stack([POINTS, np.arange(len(POINTS)) % 32])
    assert np.array_equal(read_cloud(encode_npy(rows)).fields["column5"], rows[:, 4])
    named = pack_records(dict(zip("xyz", POINTS.T, strict=False)) | {"normal": POINTS[:, :3]})
    assert np.array_equal(read_cloud(encode_npy(named)).fields["normal_2"], POINTS[:, 2])


@pytest.mark.parametrize(
    ("name", "point_count", "finite_count", "maximum", "max_intensity"),
    [
        ("ouster_cli.csv", 7712, 7712, (77.993, 75.686, 2.802), 252),
        ("veloview.csv", 7712, 7712, (77.993, 75.686, 2.802), 252),
        ("headerless8.csv", 7712, 7712, (77.993, 75.686, 2.802), 252),
        ("float64_filled_intensity.bin", 15_424, 15_424, (77.993, 77.613, 2.867), 0),
        ("ouster_signal_and_reflectivity.pcd", 41_130, 41_130, (79.005, 78.367, 2.956), 252),
        ("row_step_whole_cloud.mcap", 17_344, 15_424, (77.993, 77.613, 2.867), 0.99),
        ("livox_custommsg.mcap", 20_000, 20_000, (78.113, 78.292, 2.873), 252),
        ("compressed_cloud.mcap", 15_424, 15_424, (77.993, 77.613, 2.867), 0.99),
        ("pdal_1.2-with-color.ptx", 1065, 1065, (638_982.55, 853_535.43, 586.38), 0.062012),
        ("heart_draco.glb", 540, 540, (0.040, 0.069, 0.020), None),
    ],
)
def test_exported_files_match_expected_values(data, name, point_count, finite_count, maximum, max_intensity):
    cloud = read_file(data / "cases" / name)
    finite = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
    assert (len(cloud), len(finite), cloud.warnings) == (point_count, finite_count, ())
    assert finite.max(axis=0) == pytest.approx(maximum, abs=1e-3)
    assert (None if cloud.intensity is None else np.nanmax(cloud.intensity)) == pytest.approx(max_intensity)


def test_compact_encoding_error_is_within_half_step():
    points = generate_street_scan().copy()
    points[5], points[6], points[7, :3] = np.nan, 1e6, 0
    content = compact.encode_cloud(Cloud.from_array(points))
    decoded = read_cloud(content).to_array()
    assert len(content) < points.nbytes / 4
    assert not decoded[5:8, :3].any()
    assert (np.abs(decoded - points)[8:].max(axis=0) < [0.00501, 0.00501, 0.00501, 0.002]).all()
    assert read_cloud(compact.encode_cloud(Cloud.from_array(points[:, :3]))).intensity is None
    with pytest.raises(InvalidInput, match="reaches 327"):
        compact.encode_cloud(Cloud.from_array(points * 1000))


def test_public_samples_match_expected_values(data):
    with (data / "formats/EXPECTED.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert {data / "formats" / row["file"] for row in rows} == set(list_cloud_files(data / "formats"))
    for row in rows:
        cloud = read_file(data / "formats" / row["file"])
        finite = cloud.xyz[np.isfinite(cloud.xyz).all(axis=1)]
        assert (len(cloud), len(finite)) == (int(row["points"]), int(row["finite_points"])), row["file"]
        assert (cloud.intensity is not None) == bool(int(row["has_intensity"])), row["file"]
        if len(finite):
            expected = [float(row[f"{end}_{axis}"]) for end in ("min", "max") for axis in "xyz"]
            assert np.allclose([*finite.min(axis=0), *finite.max(axis=0)], expected, rtol=1e-9, atol=1e-6), row["file"]
        assert (cloud.rgb is not None) == bool(int(row["has_colour"])), row["file"]
        assert np.count_nonzero(~finite.any(axis=1)) == int(row["origin_points"]), row["file"]
        if row["colour_range"]:
            low, high = map(int, row["colour_range"].split(".."))
            shift, rgb = 8 * (high > 255), cloud.rgb[np.isfinite(cloud.xyz).all(axis=1)]
            assert (rgb.min(), rgb.max()) == (low >> shift, high >> shift), row["file"]
        if row["intensity_range"]:
            expected = list(map(float, row["intensity_range"].split("..")))
            assert np.allclose([cloud.intensity.min(), cloud.intensity.max()], expected, equal_nan=True), row["file"]
        if not row["file"].endswith(".bin"):
            assert len(read_cloud((data / "formats" / row["file"]).read_bytes())) == len(cloud), row["file"]


def test_field_name_is_valid_utf8():
    content = encode_npy(np.zeros(1, [(name, "f4") for name in (*"xyz", "abcdef")])).replace(b"abcdef", rb"\ud800")
    assert list(read_cloud(content).fields) == ["?"]
