import struct

import laspy
import numpy as np
import pye57
import pytest

from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud, read_file
from tests.formats.results import encode_output

XYZ = np.random.default_rng(0).uniform(0, 50, (300, 3)).round(3)


@pytest.fixture
def e57_content(tmp_path):
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), XYZ.T.copy(), strict=True))
        file.write_scan_raw(columns | {"cartesianInvalidState": np.int8(np.arange(300) == 5) * 2})
        file.write_scan_raw(columns, rotation=np.sqrt([0.5, 0, 0, 0.5]), translation=np.array([500_000.0, 0, 1]))
    return (tmp_path / "a.e57").read_bytes()


def test_scans_are_transformed_by_poses(e57_content):
    first, second = read_cloud(e57_content).xyz.reshape(2, -1, 3)
    assert np.isnan(first[5]).all() and np.allclose(first[6:], XYZ[6:], atol=1e-4)
    assert np.allclose(second, XYZ[:, [1, 0, 2]] * [-1, 1, 1] + [500_000, 0, 1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("xml", ['<!DOCTYPE a SYSTEM "{}"><a/>', '<a xmlns:s="s" s:noNamespaceSchemaLocation="{}"/>'])
def test_external_xml_reference_is_rejected(e57_content, xml, tmp_path):
    text = xml.format(tmp_path / "private").encode()
    header = e57_content[:16] + struct.pack("<3Q", len(e57_content) + 1024, len(e57_content), len(text))
    with pytest.raises(InvalidInput, match="never followed"):
        read_cloud(header + e57_content[40:] + text.ljust(1024))


def test_crs_is_written_to_laz_output(data):
    output = laspy.read(encode_output("laz", read_file(data / "cases/crs.e57")))
    assert (len(output), output.header.parse_crs().to_epsg()) == (15_424, 25832)


def test_fields_keep_their_names_and_types(tmp_path):
    values = np.arange(300) % 200
    columns = dict(zip(("cartesianX", "cartesianY", "cartesianZ"), XYZ.T.copy(), strict=True))
    columns |= {name: values.astype(np.uint8) for name in ("colorRed", "colorGreen", "colorBlue")}
    columns |= {name: values.astype(np.uint16) for name in ("rowIndex", "columnIndex")}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(columns | {"intensity": np.float32(values / 200)})
    content = encode_output("ply", read_file(tmp_path / "a.e57"))
    assert all(line in content for line in (b"uchar rowIndex\n", b"float intensity\n", b"uchar original_red\n"))
    output = read_cloud(content)
    assert np.array_equal(output.fields["rowindex"], values) and np.array_equal(output.rgb[:, 0], values)
