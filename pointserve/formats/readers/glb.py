"""Reader for binary glTF: every mesh of the scene, transformed by its nodes. External resources are never opened."""

import base64
import io
import json
import struct
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, TooLarge, quote_truncated
from pointserve.formats.readers import draco
from pointserve.formats.readers.polygons import Polygons
from pointserve.formats.readers.source import Source, wrap_library_errors

MAX_PRIMITIVE_COUNT, MAX_ATTRIBUTE_COUNT = 100_000, 64
MAX_JSON_BYTES = 32 << 20
_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
_TRIANGLES, _STRIP, _FAN = 4, 5, 6
_CLAMP, _MIRROR = 33071, 33648
_GAMMA = 2.2
_DRACO = "KHR_draco_mesh_compression"


def read_glb(source: Source) -> Cloud:
    with wrap_library_errors("GLB"), closing(draco.DracoDecoder()) as decoder:
        return _GlbReader(source, decoder).read_cloud()


class _GlbReader:
    def __init__(self, source: Source, decoder: draco.DracoDecoder) -> None:
        self.source, self.decoder, data = source, decoder, source.data
        _, version, size, json_size = struct.unpack_from("<4sIII", data)
        if version != 2 or size > len(data):
            raise ValueError(f"its version is {version}, not 2" if version != 2 else f"expected {size:,} bytes")
        if json_size > MAX_JSON_BYTES:
            raise TooLarge(f"the GLB file's JSON has {json_size:,} bytes and the limit is {MAX_JSON_BYTES:,}")
        self.gltf, self.buffer = json.loads(bytes(data[20 : 20 + json_size])), data[28 + json_size : size]
        self.images: dict[int, Array | None] = {}
        self.decoded: dict[int, Array] = {}  # by accessor index
        self.decoded_point_count = 0
        self.warnings: set[str] = set()
        for name in self.gltf.get("extensionsRequired", ()):
            if name.endswith("_compression") and name != _DRACO:
                raise InvalidInput(
                    f"the GLB file needs {quote_truncated(name)}, which is not supported; export it uncompressed"
                )

    def read_cloud(self) -> Cloud:
        # Primitives that differ only in their material share their vertices, and therefore their output rows.
        first_rows, primitives, point_count, index_count = dict[tuple[int, int], int](), [], 0, 0
        for mesh, node, matrix in sorted(self._iter_mesh_instances(), key=lambda instance: instance[:2]):
            for primitive in self.gltf["meshes"][mesh]["primitives"]:
                if len(primitive["attributes"]) > MAX_ATTRIBUTE_COUNT:
                    raise TooLarge(
                        f"a mesh of the GLB file has more than {MAX_ATTRIBUTE_COUNT} attributes; remove some"
                    )
                self._decode_primitive(primitive)
                position = primitive["attributes"]["POSITION"]
                if (node, position) not in first_rows:
                    first_rows[node, position], point_count = point_count, point_count + self._get_count(position)
                index_count += self._get_count(primitive.get("indices", position))
                if any("sparse" in self.gltf["accessors"][accessor] for accessor in primitive["attributes"].values()):
                    index_count += self._get_count(position)  # a sparse accessor is copied for each primitive
                primitives.append((primitive, matrix, first_rows[node, position]))
                if len(primitives) > MAX_PRIMITIVE_COUNT:
                    raise TooLarge(f"the GLB file has more than {MAX_PRIMITIVE_COUNT:,} primitives; merge its meshes")
        if not point_count:
            raise InvalidInput("the GLB file's scene has no mesh")
        self.source.check_limits(point_count, 12 * index_count)
        xyz = np.empty((point_count, 3))
        rgb = np.full((point_count, 3), 200, np.uint8)
        faces = []
        has_colour = False
        filled_rows = set()
        for primitive, matrix, first_row in primitives:
            vertex_count = self._get_count(primitive["attributes"]["POSITION"])
            if is_new := first_row not in filled_rows:
                local_xyz = self._read_accessor(primitive["attributes"]["POSITION"], vertex_count)
                xyz[first_row : first_row + vertex_count] = local_xyz @ matrix[:3, :3].T + matrix[:3, 3]
                filled_rows.add(first_row)
            index_accessor = primitive.get("indices")
            vertex_indices = (
                np.arange(vertex_count)
                if index_accessor is None
                else self._read_accessor(index_accessor, self._get_count(index_accessor))[:, 0]
            )
            polygons = _build_polygons(vertex_indices, primitive.get("mode", _TRIANGLES))
            if (triangles := polygons.triangulate_fans(vertex_count, "GLB")) is not None:
                faces.append(triangles + first_row)
            rows = np.arange(vertex_count) if is_new else vertex_indices
            if (colour := self._compute_colours(primitive, vertex_count, rows)) is not None:
                rgb[first_row : first_row + vertex_count][rows], has_colour = np.rint(255 * colour.clip(0, 1)), True
        return Cloud(
            xyz,
            warnings=tuple(self.warnings),
            rgb=rgb if has_colour else None,
            faces=np.concatenate(faces) if faces else None,
            units="m",
            up="y",
        )

    def _decode_primitive(self, primitive: dict[str, Any]) -> None:
        """Point a Draco primitive with no uncompressed fallback at new accessors, which hold its decoded arrays."""
        extension, accessors = primitive.get("extensions", {}).pop(_DRACO, None), self.gltf["accessors"]
        if extension is None or "bufferView" in accessors[primitive["attributes"]["POSITION"]]:
            return

        def check_limits(point_count: int, byte_count: int = 0) -> None:
            self.decoded_point_count += point_count
            self.source.check_limits(self.decoded_point_count, byte_count)

        def add_accessor(values: Array, template: dict[str, Any]) -> int:
            self.source.count_bytes(values.nbytes)
            self.decoded[len(accessors)] = values.astype(_COMPONENT_DTYPES[template["componentType"]], copy=False)
            accessors.append(template | {"count": len(values)})
            return len(accessors) - 1

        geometry = self.decoder.decode_geometry(bytes(self._get_buffer_view(extension["bufferView"])), check_limits)
        for name, unique_id in extension["attributes"].items():
            template = accessors[primitive["attributes"][name]]
            primitive["attributes"][name] = add_accessor(geometry.attributes[unique_id], template)
        if geometry.faces is not None:
            indices = add_accessor(geometry.faces.reshape(-1, 1), {"componentType": 5125, "type": "SCALAR"})
            primitive |= {"indices": indices, "mode": _TRIANGLES}

    def _iter_mesh_instances(self) -> Iterator[tuple[int, int, Array]]:
        """Yield the mesh index, node index and 4×4 world transform of each mesh instance in the scene."""
        from scipy.spatial.transform import Rotation

        if not self.gltf.get("scenes"):
            yield from ((mesh, mesh, np.eye(4)) for mesh in range(len(self.gltf.get("meshes", ()))))
            return
        stack = [(root, np.eye(4)) for root in self.gltf["scenes"][self.gltf.get("scene", 0)].get("nodes", ())]
        for _ in range(min(len(self.gltf.get("nodes", ())), MAX_PRIMITIVE_COUNT)):
            if not stack:
                return
            node_index, parent = stack.pop()
            node, local_matrix = self.gltf["nodes"][node_index], np.eye(4)
            local_matrix[:3, :3] = Rotation.from_quat(node["rotation"]).as_matrix() if "rotation" in node else np.eye(3)
            local_matrix[:3, :3] = local_matrix[:3, :3] * node.get("scale", 1)
            local_matrix[:3, 3] = node.get("translation", 0)
            matrix = parent @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else local_matrix)
            stack += [(child, matrix) for child in node.get("children", ())[:MAX_PRIMITIVE_COUNT]]
            if len(stack) > MAX_PRIMITIVE_COUNT:
                break
            if "mesh" in node:
                yield node["mesh"], node_index, matrix
        if stack:
            raise ValueError(f"its nodes are not a tree, or are more than {MAX_PRIMITIVE_COUNT:,}")

    def _get_count(self, accessor: int) -> int:
        return max(int(self.gltf["accessors"][accessor]["count"]), 0)

    def _get_buffer_view(self, view_index: int) -> memoryview:
        view = self.gltf["bufferViews"][view_index]
        if view["buffer"] or "uri" in self.gltf["buffers"][0]:
            raise InvalidInput("the GLB file refers to its buffer by URI, which is never followed; embed the buffer")
        return self.buffer[view.get("byteOffset", 0) :][: view["byteLength"]]

    def _view_array(self, accessor: dict[str, Any], count: int, width: int, component_type: int) -> Array:
        dtype = np.dtype(_COMPONENT_DTYPES[component_type])
        if "bufferView" not in accessor:
            return np.zeros((count, width), dtype)
        view = np.frombuffer(self._get_buffer_view(accessor["bufferView"])[accessor.get("byteOffset", 0) :], np.uint8)
        stride = self.gltf["bufferViews"][accessor["bufferView"]].get("byteStride") or width * dtype.itemsize
        if not 0 < stride < 256 or (count and (count - 1) * stride + width * dtype.itemsize > len(view)):
            raise ValueError("an accessor runs past its data")
        return np.ndarray((count, width), dtype, view, 0, (stride, dtype.itemsize))

    def _read_accessor(self, accessor_index: int, count: int, rows: Array | None = None) -> Array:
        accessor = self.gltf["accessors"][accessor_index]
        width, component_type = _COMPONENT_COUNTS[accessor["type"]], accessor["componentType"]
        values = (
            self.decoded[accessor_index]
            if accessor_index in self.decoded
            else self._view_array(accessor, count, width, component_type)
        )
        if sparse := accessor.get("sparse"):
            values, sparse_count, sparse_indices = values.copy(), min(sparse["count"], count), sparse["indices"]
            sparse_rows = self._view_array(sparse_indices, sparse_count, 1, sparse_indices["componentType"])[:, 0]
            values[sparse_rows] = self._view_array(sparse["values"], sparse_count, width, component_type)
        values = values if rows is None else values[rows]
        return values / np.iinfo(values.dtype).max if accessor.get("normalized") and component_type != 5126 else values

    def _compute_colours(self, primitive: dict[str, Any], count: int, rows: Array) -> Array | None:
        """Return the gamma-encoded product of base colour, texture and vertex colour; or None if there are none."""
        material = self.gltf["materials"][primitive["material"]] if "material" in primitive else {}
        specular_glossiness = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
        metallic_roughness, attributes, factors = material.get("pbrMetallicRoughness", {}), primitive["attributes"], []
        if factor := metallic_roughness.get("baseColorFactor", specular_glossiness.get("diffuseFactor")):
            factors.append(np.array(factor[:3], float) ** (1 / _GAMMA))
        if (colour_accessor := attributes.get("COLOR_0")) is not None:
            values = self._read_accessor(colour_accessor, count, rows)[:, :3]
            component_type = self.gltf["accessors"][colour_accessor]["componentType"]
            # glTF specifies linear colour, but exporters that write uint8 write gamma-encoded values.
            factors.append(
                values / (255 if values.dtype == np.uint8 else 1) if component_type == 5121 else values ** (1 / _GAMMA)
            )
        texture_info = metallic_roughness.get("baseColorTexture", specular_glossiness.get("diffuseTexture"))
        if texture_info and (uv := attributes.get(f"TEXCOORD_{texture_info.get('texCoord', 0)}")) is not None:
            factors += self._sample_texture(texture_info, self._read_accessor(uv, count, rows))
        return np.prod(np.broadcast_arrays(*factors), axis=0) if factors else None

    def _sample_texture(self, texture_info: dict[str, Any], uv: Array) -> list[Array]:
        texture = self.gltf["textures"][texture_info["index"]]
        image_index = texture.get("extensions", {}).get("EXT_texture_webp", texture).get("source")
        if image_index not in self.images:
            self.images[image_index] = (
                None if image_index is None else self._decode_image(self.gltf["images"][image_index])
            )
        if (image := self.images[image_index]) is None:
            self.warnings.add("a texture is outside the GLB file, or is not PNG, JPEG or WebP, and was ignored")
            return []
        transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
        cos, sin = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
        uv = np.nan_to_num(uv * transform.get("scale", 1) @ [[cos, -sin], [sin, cos]] + transform.get("offset", 0))
        sampler, pixels = self.gltf["samplers"][texture["sampler"]] if "sampler" in texture else {}, []
        for coordinate, wrap, size in zip(uv.T, ("wrapS", "wrapT"), image.shape[1::-1], strict=True):
            if sampler.get(wrap) == _MIRROR:
                coordinate = 1 - np.abs(coordinate % 2 - 1)
            elif sampler.get(wrap) != _CLAMP:
                # A vertex on the far edge belongs to that edge.
                coordinate = np.where(coordinate == 1, 1, coordinate % 1)
            pixels.append((coordinate * size).clip(0, size - 1).astype(int))
        return [image[pixels[1], pixels[0]] / 255]

    def _decode_image(self, image_info: dict[str, Any]) -> Array | None:
        from PIL import Image, UnidentifiedImageError

        uri = image_info.get("uri", "")
        if "bufferView" not in image_info and not uri.startswith("data:"):
            return None
        content = (
            self._get_buffer_view(image_info["bufferView"])
            if "bufferView" in image_info
            else base64.b64decode(uri.split(",")[1])
        )
        try:
            image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP"))
        except UnidentifiedImageError:
            return None
        self.source.count_bytes(4 * image.width * image.height)
        return np.asarray(image.convert("RGB"))


def _build_polygons(indices: Array, mode: int) -> Polygons:
    if mode == _FAN:
        return Polygons(indices, np.array([len(indices)]))
    if mode == _STRIP:
        indices = np.column_stack([indices[:-2], indices[1:-1], indices[2:]]).ravel()
    return Polygons(indices[: len(indices) // 3 * 3], np.full(len(indices) // 3, 3 * (mode in (_TRIANGLES, _STRIP))))
