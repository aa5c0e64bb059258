import numpy as np
import pytest
import trimesh

from pointserve.errors import InvalidInput
from pointserve.formats import read_cloud
from tests.formats.samples import encode_ptx, generate_points

ROWS = generate_points(12).astype(float)
POSE = trimesh.transformations.rotation_matrix(1, [1, 2, 3], [4, 5, 6])


@pytest.mark.parametrize("name", ["a.ptx", "a.txt", ""])
def test_scans_are_transformed_by_poses(name):
    coloured = np.column_stack([ROWS, np.tile([10, 20, 30], (12, 1))])
    second_scan = encode_ptx(coloured, POSE).splitlines()
    second_scan[10] = b"0 0 0 0.5"  # no return
    cloud = read_cloud(encode_ptx(coloured) + b"\r\n".join(second_scan), name)
    expected = np.concatenate([ROWS[:, :3], trimesh.transform_points(ROWS[:, :3], POSE)])
    expected[12] = np.nan
    assert np.allclose(cloud.xyz, expected, equal_nan=True)
    assert cloud.fields["scan_index"].tolist() == [0] * 12 + [1] * 12
    assert np.array_equal(cloud.intensity[13:], ROWS[1:, 3]) and (cloud.rgb[13:] == (10, 20, 30)).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_ptx(ROWS) + b"1 2 3 0.5\n" * 10, "line 23 .* scan's header"),
        (encode_ptx(ROWS, POSE.T), "last column"),
        (encode_ptx(ROWS).replace(b"2\n6\n", b"2\n7\n"), "14 points"),
        (encode_ptx(ROWS).rstrip() + b" 1 2 3\n", "line 22 .* 7 values, not 4"),
    ],
)
def test_malformed_file_is_rejected_with_cause(content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_cloud(content, "a.ptx")
