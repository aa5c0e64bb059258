import io

import numpy as np
import pytest

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import read_cloud
from pointserve.formats.structured_arrays import pack_records
from pointserve_segmentation.synthetic import generate_street_scan

XYZ = [[494428.61, 4877455.58, 131.5], [-1.25, 0.001, 7.0], [3.0, 4.5, -6.75]]
PLAIN = "494428.61 4877455.58 131.5 10\n-1.25 1e-3 7 20\n3 4.5 -6.75 30\n"
COMMAS = "x,y,z,intensity\n" + PLAIN.replace(" ", ",")
SEMICOLONS = COMMAS.replace(",", ";")
RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(200, 3))
RGB = (RNG.integers(200, size=(200, 1)) + RNG.integers(56, size=(200, 3))).astype(np.uint8)
NORMALS = np.abs(POINTS) / np.linalg.norm(POINTS, axis=1, keepdims=True)
INTENSITY = RNG.integers(256, size=200)


def read_string(text, name="a.csv"):
    return read_cloud(text.encode(), name)


def format_lines(text, template):
    return "".join(template.format(line) + "\n" for line in text.splitlines())


TEXT_VARIANTS = [
    PLAIN,
    PLAIN.rstrip(),
    PLAIN.replace(" ", " \t "),
    PLAIN.replace(" ", "\t").replace(".", ","),
    PLAIN.replace(".", ","),
    PLAIN.replace(" ", ", "),
    "3\n" + PLAIN,
    "2\n" + PLAIN.replace("20\n", "20\n1\n"),
    "Survey of 3 May\n# made by hand\n" + PLAIN + "// the end\n",
    "\ufeff" + COMMAS.upper().replace("\n", "\r\n"),
    COMMAS.replace("\n", "\r"),
    COMMAS.replace("\n", "\n\n,,,\n"),
    "Site A,,,\nExported,2024,,\n\n" + COMMAS,
    "sep=;\n" + SEMICOLONS.replace(".", ","),
    "//" + SEMICOLONS.replace("ity\n", "ity\n3\n"),
    COMMAS.replace("x,y,z", '"//X","Y","Z"'),
    "# x y z i\n" + PLAIN,
    COMMAS.replace("ity\n", "ity\nm,m,m,\n"),
    format_lines(COMMAS, "{},"),
    format_lines(COMMAS, '"a, b",{},name'),
    format_lines(SEMICOLONS.replace(".", ",").replace(";", '","'), '"{}"'),
    COMMAS.replace("x,y,z", "Easting (m),Northing [m],Elevation"),
    COMMAS.replace("x,y,z", "Points:0,Points:1,Points:2"),
    COMMAS.replace("x,y,z", '"Points_m_XYZ:0","Points_m_XYZ:1","Points_m_XYZ:2"'),
    COMMAS.replace("x,y,z", "Points_0,Points_1,Points_2"),
    COMMAS.replace("x,y,z", "px,py,pz"),
    COMMAS.replace("x,y,z", "x_m,y_m,z_m"),
    "# frame num: 0\n# TIMESTAMP (ns), ROW, X1 (m), Y1 (m), Z1 (m), REFLECTIVITY (%), X2 (m), Y2 (m), Z2 (m), SIGNAL\n"
    + format_lines(PLAIN.replace(" ", ","), "991001458753,0,{},1,2,3,4000"),
]


@pytest.mark.parametrize("text", TEXT_VARIANTS)
def test_text_variants_give_same_points(text):
    for name in ("a.csv", "A.XYZ", "a.pts", ""):
        cloud = read_string(text, name)
        assert (cloud.xyz.tolist(), cloud.intensity.tolist(), cloud.warnings) == (XYZ, [10, 20, 30], ())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (COMMAS.replace(".", ","), "decimal commas"),
        ("1,5,2,5,3,5\n", "decimal commas"),
        (SEMICOLONS.replace("-1.25", "-1,250"), "line 3 .* another decimal mark"),
        (SEMICOLONS.replace("4.5", "4.000,5"), "line 4 .* column 2 .* thousands separator"),
        (SEMICOLONS.replace("494428.61", "494.428,61"), "line 2 .* column 1 .* thousands separator"),
        (COMMAS.replace("-1.25", "#N/A"), "line 3 .* column 1"),
        (COMMAS.replace("494428.61", "#DIV/0!"), "line 2 .* column 1"),
        (PLAIN.replace("131.5 10", ""), "not three or more"),
        (COMMAS[:-9], "line 4 .* truncated"),
        (COMMAS[:-3], "truncated"),
        ("4\n" + PLAIN, "truncated"),
        ("2\n" + PLAIN, "after all the points"),
        (COMMAS.replace("x,y,z", "a,b,c"), "does not name columns x, y and z"),
        ("# " + COMMAS.replace("x,y,z", "range,azimuth,elevation"), "does not name columns x, y and z"),
        (COMMAS.replace("x,y,z", "nx,ny,nz"), "does not name columns x, y and z"),
        ("# time (s) u v w\n" + PLAIN, "does not name columns x, y and z"),
        (format_lines(PLAIN, "1700000000.5 {}"), "is a timestamp"),
        (format_lines(PLAIN, "p1 {}"), "add a header"),
        ("".join(f"{i} 1.5 2.5 3.5\n" for i in range(20)), "is a row index"),
        ("3\n" + format_lines(PLAIN, "p1 {}"), "add a header"),
        ("n/a 2 3\n4 5 6\n", "'n/a 2 3' is not three or more"),
        ("x;y;z\n1 000,5;2 000,5;3\n", "thousands separator"),
        ("x,y,z\n", "no row"),
    ],
)
def test_ambiguous_or_truncated_text_is_rejected_with_cause(text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_string(text)


def test_numbers_match_python_float():
    values = RNG.uniform(0.1, 1, 30_000) * RNG.choice([-1, 1], 30_000) * 10.0 ** RNG.integers(-3, 9, 30_000)
    for template in ("{!r}", "{:.6f}", "{:.17e}", "{:+.3E}"):
        words = np.array([template.format(value) for value in values.tolist()]).reshape(-1, 3)
        assert np.array_equal(read_string("\n".join(map(" ".join, words))).xyz, words.astype(float))
    special_values = read_string("x,y,z\nNaN,-inf,Infinity\n,1e400,-nan(ind)\n1e-40,.5,5.\n").xyz
    assert np.allclose(
        special_values, [[np.nan, -np.inf, np.inf], [np.nan, np.inf, np.nan], [1e-40, 0.5, 5]], 1e-12, 0, True
    )


def test_header_sets_column_order_and_units():
    cloud = read_string("id,lat,lon,alt,R,G,B\n1,48.5,9.25,400,0.2,0.4,1\n")
    assert (cloud.xyz.tolist(), cloud.units, cloud.rgb.tolist()) == ([[9.25, 48.5, 400]], "degrees", [[51, 102, 255]])
    assert read_string("X (mm);Y (mm);Z (mm)\n1;2;3\n").units == "mm"


def test_row_count_is_checked_before_parsing():
    def reject_cloud(points, size=0):
        raise TooLarge(str(points))

    with pytest.raises(TooLarge, match=r"^3$"):
        read_cloud((COMMAS + "\n\n").encode(), "a.csv", check_limits=reject_cloud)


@pytest.mark.parametrize(
    ("columns", "has_colour", "has_intensity"),
    [
        ([RGB], True, False),
        ([RGB / 255], True, False),
        ([RGB * 257.0], True, False),
        ([NORMALS], False, False),
        ([NORMALS, RGB], True, False),
        ([RGB, np.full(200, 255)], True, False),
        ([INTENSITY, RGB], True, True),
        ([RGB, INTENSITY, NORMALS], True, True),
        ([INTENSITY, np.arange(200) % 16, np.linspace(0, 0.1, 200)], False, True),
    ],
)
def test_unnamed_columns_are_inferred_from_values(columns, has_colour, has_intensity):
    rows = np.column_stack([POINTS, *columns])
    np.savetxt(text := io.BytesIO(), rows, "%.6f")
    np.save(array := io.BytesIO(), rows)
    from_text, from_array = read_cloud(text.getvalue(), "a.xyz"), read_cloud(array.getvalue())
    for cloud in (from_text, from_array):
        assert np.array_equal(cloud.rgb, RGB if has_colour else None)
    assert np.array_equal(from_text.intensity, INTENSITY if has_intensity else None)
    assert np.array_equal(from_array.intensity, rows[:, 3].astype(np.float32))  # an array's fourth column


@pytest.mark.parametrize("names", ["r g b", "Red Green Blue"])
@pytest.mark.parametrize(
    "colours", [RGB, RGB / 255, RGB / 127.5 - 1, RGB * 1.0, RGB.astype(">u2") * 257, RGB.astype(int)]
)
def test_named_colour_is_read_at_any_scale(names, colours):
    np.save(
        file := io.BytesIO(), pack_records(dict(zip([*"xyz", *names.split()], [*POINTS.T, *colours.T], strict=True)))
    )
    assert np.array_equal(read_cloud(file.getvalue()).rgb, RGB)


@pytest.mark.parametrize(
    ("type_letter", "word"),
    [("F", repr(float(np.uint32(0xA00051).view(np.float32)))), ("F", "4288675921"), ("U", "10485841")],
)
def test_ascii_pcd_packed_colour_is_read(type_letter, word):
    header = f"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F {type_letter}\nPOINTS 1\nDATA ascii\n"
    assert read_string(f"{header}1 2 3 {word}\n", "a.pcd").rgb.tolist() == [[0xA0, 0, 0x51]]


def test_scan_count_is_limited(monkeypatch):
    monkeypatch.setattr("pointserve.formats.readers.text.MAX_SCAN_COUNT", 3)
    assert len(read_string(("3\n" + PLAIN) * 3)) == 9
    with pytest.raises(TooLarge, match="more than 3 scans"):
        read_string("3\n" + PLAIN + "0\n" * 3)


def test_constant_column_is_not_colour_channel():
    rgb = np.column_stack([RGB[:, :2], 255 - RGB[:, 2]])
    np.savetxt(text := io.BytesIO(), np.column_stack([POINTS, np.zeros(200), rgb]), "%.4f")
    assert np.array_equal(read_cloud(text.getvalue(), "a.xyz").rgb, rgb)


def build_sensor_columns():
    scan = generate_street_scan(0.02).astype(float)
    (x, y, z), distance = scan.T[:3], np.linalg.norm(scan[:, :3], axis=1)
    azimuth, elevation = np.arctan2(y, x), np.arcsin(z / distance)
    beam = np.rint(15 * (elevation - elevation.min()) / np.ptp(elevation))
    return scan[:, :3], {
        "reflectivity": np.rint(scan[:, 3] * 255),
        "signal": np.rint(scan[:, 3] * 2e5 / distance**2),
        "azimuth": np.degrees(azimuth) % 360,
        "centidegrees": np.rint(np.degrees(np.pi / 2 - azimuth) % 360 * 100),
        "radians": azimuth,
        "elevation": np.degrees(elevation),
        "range": distance,
        "ring": beam % 8 * 2 + beam // 8,  # interleaved, as a VLP-16's laser ids are
        "time": np.linspace(0, 0.1, len(scan)),
        "label": np.random.default_rng(0).integers(20, size=len(scan)),
    }


@pytest.mark.parametrize(
    "layout",
    [
        "azimuth elevation range reflectivity time",
        "ring centidegrees reflectivity",
        "radians reflectivity",
        "time reflectivity ring",
        "range signal reflectivity",
        "label reflectivity",
        "reflectivity label",
        "azimuth range",
    ],
)
def test_unnamed_intensity_is_not_confused_with_geometry_time_or_photon_counts(layout):
    xyz, columns = build_sensor_columns()
    rows = np.column_stack([xyz, *(columns[name] for name in layout.split())])
    np.savetxt(text := io.BytesIO(), rows, "%.6f", ",")
    np.save(array := io.BytesIO(), rows)
    cloud = read_cloud(text.getvalue(), "a.csv")
    assert np.array_equal(cloud.intensity, columns["reflectivity"] if "reflectivity" in layout else None)
    assert cloud.rgb is None and len(cloud.fields) == rows.shape[1] - 3
    if rows.shape[1] >= 6:
        assert np.array_equal(read_cloud(array.getvalue()).intensity, columns["reflectivity"])
