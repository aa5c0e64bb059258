import sys

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import read_cloud
from tests.formats.readers.test_meshes import edit_glb
from tests.formats.samples import encode_draco_glb

SPHERE = trimesh.creation.icosphere(2)
COLOURS = np.rint(127 + 127 * SPHERE.vertices).astype(np.uint8)
COLOUR_ACCESSOR = {"componentType": 5121, "type": "VEC3", "normalized": True}


@pytest.mark.parametrize("options", [{"preserve_order": True}, {"compression_level": 10, "create_metadata": True}])
def test_draco_mesh_keeps_vertices_faces_and_colour(options):
    attributes = {"COLOR_0": (COLOUR_ACCESSOR, COLOURS)}
    cloud = read_cloud(encode_draco_glb(SPHERE.vertices, SPHERE.faces, attributes, quantization_bits=14, **options))
    distances, indices = cKDTree(SPHERE.vertices).query(cloud.xyz)
    assert len(cloud) == len(SPHERE.vertices) and distances.max() < 2e-4
    assert np.array_equal(cloud.rgb, COLOURS[indices])
    assert sorted(map(sorted, indices[cloud.faces].tolist())) == sorted(map(sorted, SPHERE.faces.tolist()))


@pytest.mark.parametrize("preserve_order", [True, False])
def test_declared_counts_are_checked_before_decoding(preserve_order):
    def reject_cloud(points, size=0):
        raise TooLarge(f"{points} points, {size} bytes")

    content = encode_draco_glb(SPHERE.vertices, SPHERE.faces, preserve_order=preserve_order)
    with pytest.raises(TooLarge, match=f"^162 points, {12 * (162 + 320)} bytes"):
        read_cloud(content[:-200] + bytes(200), check_limits=reject_cloud)


def test_missing_extra_is_named_in_error(monkeypatch):
    content = encode_draco_glb(SPHERE.vertices, SPHERE.faces)
    monkeypatch.setitem(sys.modules, "DracoPy", None)
    with pytest.raises(InvalidInput, match=r"pip install '\.\[draco\]'"):
        read_cloud(content)


def test_mesh_decoding_memory_is_limited():
    sphere = trimesh.creation.icosphere(3)
    constant = COLOUR_ACCESSOR, np.zeros((len(sphere.vertices), 127), np.uint32)
    content = encode_draco_glb(sphere.vertices, sphere.faces, {"_UNUSED": constant}, preserve_order=True)
    assert len(read_cloud(content)) == len(sphere.vertices)
    attributes = {f"_UNUSED_{index}": constant for index in range(120)}
    content = encode_draco_glb(sphere.vertices, sphere.faces, attributes, preserve_order=True)

    def hide_attributes(gltf):
        gltf["meshes"][0]["primitives"][0]["attributes"] = {"POSITION": 0}

    with pytest.raises(InvalidInput, match="needs over 64 MiB"):
        read_cloud(edit_glb(content, hide_attributes))
