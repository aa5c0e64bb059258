import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image

from pointserve.errors import InvalidInput, PointserveError, TooLarge
from pointserve.formats import read_cloud
from pointserve.formats.writers import ply

SPHERE = trimesh.creation.icosphere(1)
COLOURS = np.random.default_rng(0).integers(256, size=(len(SPHERE.vertices), 3), dtype=np.uint8)
COLOURED_SPHERE = trimesh.Trimesh(SPHERE.vertices, SPHERE.faces, vertex_colors=COLOURS, process=False)
EXPORTS = {
    "binary.ply": COLOURED_SPHERE.export(file_type="ply"),
    "ascii.ply": COLOURED_SPHERE.export(file_type="ply", encoding="ascii"),
    "a.obj": COLOURED_SPHERE.export(file_type="obj").encode(),
    "a.off": COLOURED_SPHERE.export(file_type="off").encode(),
    "a.glb": COLOURED_SPHERE.export(file_type="glb"),
    "binary.stl": COLOURED_SPHERE.export(file_type="stl"),
    "ascii.stl": COLOURED_SPHERE.export(file_type="stl_ascii").encode(),
}
# A square and a triangle, with a vertex that no face uses.
HOUSE = np.float32([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [9, 9, 9], [0.5, 2, 0]])
HOUSE_ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in HOUSE)
HOUSE_FACES = [[0, 1, 2], [0, 2, 3], [3, 2, 5]]


def encode_house_ply(encoding):
    header = (
        f"ply\nformat {encoding} 1.0\nelement vertex 6\nproperty float x\nproperty float y\nproperty float z\n"
        "element face 2\nproperty uchar flags\nproperty list uchar int vertex_indices\n"
        "property uchar red\nproperty uchar green\nproperty uchar blue\nend_header\n"
    ).encode()
    if encoding == "ascii":
        return header + f"{HOUSE_ROWS}7 4 0 1 2 3 255 0 0\n7 3 3 2 5 0 0 255\n".encode()
    byte_order = "<" if "little" in encoding else ">"
    faces = struct.pack(f"{byte_order}BB4i3BBB3i3B", 7, 4, 0, 1, 2, 3, 255, 0, 0, 7, 3, 3, 2, 5, 0, 0, 255)
    return header + HOUSE.astype(byte_order + "f4").tobytes() + faces


def edit_glb(content, edit):
    (size,) = struct.unpack_from("<I", content, 12)
    edit(gltf := json.loads(content[20 : 20 + size]))
    text, rest = json.dumps(gltf).encode(), content[20 + size :]
    return struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text) + len(rest), len(text), b"JSON") + text + rest


def encode_textured_glb():
    image = Image.fromarray(np.uint8([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [90, 90, 90]]]))
    visual = trimesh.visual.TextureVisuals(HOUSE[:4, :2], trimesh.visual.material.PBRMaterial(baseColorTexture=image))
    return trimesh.Trimesh(HOUSE[:4], HOUSE_FACES[:2], visual=visual, process=False).export(file_type="glb")


@pytest.mark.parametrize("name", EXPORTS)
def test_mesh_keeps_vertex_order_and_colours(name):
    cloud = read_cloud(EXPORTS[name], name)
    assert np.allclose(cloud.xyz[cloud.faces], SPHERE.triangles, atol=1e-6) and cloud.faces.dtype == np.int32
    assert name.endswith("stl") or np.array_equal(cloud.faces, SPHERE.faces)
    assert name.endswith(("stl", "off")) or np.array_equal(cloud.rgb, COLOURS)
    assert (cloud.units, cloud.up) == (("m", "y") if name == "a.glb" else (None, None))
    assert np.array_equal(read_cloud(EXPORTS[name]).xyz, cloud.xyz)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("a.ply", encode_house_ply(encoding)) for encoding in ("ascii", "binary_little_endian", "binary_big_endian")),
        ("a.off", f"OFF\n# a house\n6 2 0\n{HOUSE_ROWS}4 0 1 2 3 255 0 0\n3 3 2 5 0 0 255\n".encode()),
        ("a.off", f"OFF6 2 0\n{HOUSE_ROWS}4 0 1 2 3 1 0 0 1\n3 3 2 5 0 0 1 1".encode()),
    ],
    ids=["ascii", "little", "big", "off", "modelnet"],
)
def test_mixed_polygons_keep_face_colours(name, content):
    cloud = read_cloud(content, name)
    assert np.array_equal(cloud.xyz, HOUSE) and cloud.faces.tolist() == HOUSE_FACES
    assert cloud.rgb[[0, 5]].tolist() == [[255, 0, 0], [0, 0, 255]]


def test_obj_accepts_negative_and_compound_indices():
    v = [f"v {row}" for row in HOUSE_ROWS.splitlines()]
    lines = ["mtllib a.mtl", *v[:4], "vt 0 0", "vn 0 0 1", "f -4/1/1 -3/1/1 -2/1/1 -1/1/1", *v[4:], "f 4//1 3//1 -1//1"]
    cloud = read_cloud("\r\n".join(lines).encode(), "a.obj")
    assert np.array_equal(cloud.xyz, HOUSE) and cloud.faces.tolist() == HOUSE_FACES
    assert cloud.rgb is None and "never opened" in cloud.warnings[0]


def test_out_of_range_vertex_index_is_reported():
    with pytest.raises(InvalidInput, match="out of range for 3 vertices"):
        read_cloud(b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 4\n", "a.obj")
    cloud = read_cloud(ply.encode_ply(dict(zip("xyz", HOUSE.T, strict=True)), faces=np.array([[0, 1, 6]])))
    assert len(cloud) == 6 and cloud.faces is None and cloud.warnings


def test_binary_stl_with_solid_header_is_read_with_colour():
    content = bytearray(b"solid" + EXPORTS["binary.stl"][5:])
    content[84 + 49 :: 50] = b"\xfc" * len(SPHERE.faces)
    assert (read_cloud(bytes(content), "a.stl").rgb == (255, 0, 0)).all()


def test_glb_node_transforms_are_applied():
    scene, transform = trimesh.Scene(), trimesh.transformations.rotation_matrix(1, [1, 2, 3], [4, 5, 6])
    scene.add_geometry(COLOURED_SPHERE, node_name="a", geom_name="ball", transform=transform)
    scene.graph.update("b", "a", matrix=transform, geometry="ball")
    cloud = read_cloud(scene.export(file_type="glb"))
    expected = [trimesh.transform_points(SPHERE.vertices, matrix) for matrix in (transform, transform @ transform)]
    assert np.allclose(cloud.xyz, np.concatenate(expected), atol=1e-5) and cloud.faces.max() == len(cloud) - 1

    def set_node_transform(gltf):
        gltf["nodes"][-1] |= {"rotation": [0, 0, 0.5**0.5, 0.5**0.5], "scale": [2, 1, 1], "translation": [0, 0, 5]}

    x, y, z = SPHERE.vertices.T
    assert np.allclose(read_cloud(edit_glb(EXPORTS["a.glb"], set_node_transform)).xyz.T, [-y, 2 * x, z + 5], atol=1e-6)


def test_glb_colour_comes_from_texture_and_material():
    assert read_cloud(encode_textured_glb()).rgb.tolist() == [[0, 0, 255], [90, 90, 90], [0, 255, 0], [255, 0, 0]]
    untextured = {"pbrMetallicRoughness": {"baseColorFactor": [1, 0.218, 0, 1]}}
    assert (
        read_cloud(edit_glb(encode_textured_glb(), lambda t: t.update(materials=[untextured]))).rgb == (255, 128, 0)
    ).all()


def test_glb_texture_counts_toward_byte_limit():
    sizes = []
    read_cloud(encode_textured_glb(), check_limits=lambda points, size=0: sizes.append((points, size)))
    assert sizes == [(4, 72), (4, 72 + 2 * 2 * 4)]


def test_glb_external_resources_are_not_opened(tmp_path):
    Image.new("RGB", (2, 2), "red").save(path := tmp_path / "private.png")
    cloud = read_cloud(edit_glb(encode_textured_glb(), lambda gltf: gltf.update(images=[{"uri": str(path)}])))
    assert cloud.rgb is None and "outside" in cloud.warnings[0]
    with pytest.raises(InvalidInput, match="never followed"):
        read_cloud(edit_glb(encode_textured_glb(), lambda gltf: gltf["buffers"][0].update(uri=str(path))))


@pytest.mark.parametrize(
    ("edit", "error_type", "cause"),
    [
        (lambda gltf: gltf["nodes"][0].update(children=[0, 0]), InvalidInput, "not a tree"),
        (lambda gltf: [accessor.update(count=10**10) for accessor in gltf["accessors"]], TooLarge, "limit"),
        (lambda gltf: [accessor.update(count=10**4) for accessor in gltf["accessors"]], InvalidInput, "past its data"),
        (lambda gltf: gltf.update(extensionsRequired=["EXT_meshopt_compression"]), InvalidInput, "uncompressed"),
    ],
)
def test_invalid_glb_is_rejected_with_cause(edit, error_type, cause):
    with pytest.raises(error_type, match=cause):
        read_cloud(edit_glb(EXPORTS["a.glb"], edit))


@pytest.mark.parametrize("name", ["uneven.ply", "textured.glb"])
def test_corrupt_file_gives_valid_mesh_or_pointserve_error(name):
    original = encode_textured_glb() if "glb" in name else encode_house_ply("binary_big_endian")
    rng, rejected_count = np.random.default_rng(2), 0
    for _ in range(300):
        content, offset = bytearray(original), rng.integers(len(original))
        content[offset : offset + rng.integers(3)] = rng.choice([b"9", b"-1", b" ", b"\n", b"\xff", b"1e99", b"nan"])
        try:
            cloud = read_cloud(bytes(content), name)
            assert cloud.faces is None or 0 <= cloud.faces.min() <= cloud.faces.max() < len(cloud)
        except PointserveError:
            rejected_count += 1
    assert rejected_count


@pytest.mark.parametrize(("name", "content"), [("a.off", f"OFF\n6 0 0\n{HOUSE_ROWS}"), ("a.obj", "v 1 2 3\n" * 6)])
def test_mesh_without_faces_is_read(name, content):
    cloud = read_cloud(content.encode(), name)
    assert len(cloud) == 6 and cloud.faces is None


def test_large_polygon_counts_toward_byte_limit():
    def check_limits(points, size=0):
        if size > 100_000:
            raise TooLarge(f"{size} bytes")

    indices = " 1" * 20_000
    header = encode_house_ply("binary_little_endian").replace(b"list uchar int", b"list int uchar")
    faces = b"".join(struct.pack(f"<Bi{size + 3}x", 7, size) for size in (3, 20_000))
    for name, content in {
        "a.obj": f"v 1 2 3\nf{indices}\n".encode(),
        "a.off": f"OFF\n6 1 0\n{HOUSE_ROWS}20000{indices}\n".encode(),
        "a.ply": header.partition(b"end_header\n")[0] + b"end_header\n" + HOUSE.tobytes() + faces,
    }.items():
        with pytest.raises(TooLarge):
            read_cloud(content, name, check_limits=check_limits)
