"""Rewrites most generated requests to pass the reader and option validation, which reject random data."""

import hashlib
import random
from typing import Any

import numpy as np

from pointserve.cloud import Array
from pointserve.formats.writers import ply
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation
from pointserve_gateway.registry import TASKS
from pointserve_placerec.visual_odometry import synthetic as camera
from tests.formats.samples import encode_npy
from tests.gateway.limits.degenerate_clouds import DEGENERATE_CLOUDS, make_degenerate_cloud
from tests.support.servers import Server

MAP_NAME, SUBMAP_IDS = "town", ("place", "street")
FRAME_COUNT = 6
EDGE_CASE_NUMBERS = (0, 1e-320, 1e-30, 0.5, -3, 40, 1e4, -1e6, 9e8, 1e30, 1e300)


class ValidInputGenerator:
    def __init__(self, server: Server, seed: int) -> None:
        self.http, self.random, self.rng = server.http, random.Random(seed), np.random.default_rng(seed)
        self.models = server.http.get("/v1/models").json()["models"]
        self.clouds = {name: task.generate_cloud(0.1).xyz for name, task in TASKS.items()}
        self.clip = camera.generate_clip(FRAME_COUNT)
        with server.create_client() as client:
            client.put_submap(MAP_NAME, SUBMAP_IDS[0], self.clouds["locate"], np.eye(4))
            client.put_submap(
                MAP_NAME,
                SUBMAP_IDS[1],
                camera.generate_scene() - (0, 0, 1.6),
                make_rigid_transform(np.eye(3), np.array([99, 0, 0])),
            )
        self.map_archive = self.http.get(f"/v1/maps/{MAP_NAME}/export").content

    def restore_map(self) -> None:
        """Restore the map only occasionally, so that other calls also see what the fuzzer stored."""
        if self.sample_bool(0.3) or self.http.get(f"/v1/maps/{MAP_NAME}").is_error:
            self.http.put(f"/v1/maps/{MAP_NAME}?replace=true", content=self.map_archive).raise_for_status()

    def sample_bool(self, probability: float) -> bool:
        return self.random.random() < probability

    def rewrite_case(self, case: Any, keep_options: bool) -> str:
        """Modify `case` in place, and return a description of its body."""
        route = case.operation.definition.raw["operationId"]
        for name, existing_name in (("map", MAP_NAME), ("id", self.random.choice(SUBMAP_IDS))):
            if name in (case.path_parameters or {}) and self.sample_bool(0.8):
                case.path_parameters[name] = existing_name
        if not keep_options and self.sample_bool(0.95):
            case.query = self._generate_options(route, case.query or {})
        if not case.operation.body or self.sample_bool(0.05):
            return "the generated body"
        case.media_type = "application/octet-stream"
        if route == "import_map":
            case.body = self._generate_map_archive()
            return "a map file"
        if route == "locate" and self.sample_bool(0.3):
            case.media_type, case.body = "multipart/form-data", {"images": self._generate_images()}
            scale = self.random.choice(
                [{"camera_height": self.clip.camera_height}, {"poses": self._generate_trajectory()}]
            )
            case.query = {"intrinsics": self._generate_intrinsics()} | scale | (case.query or {})
            return "a clip"
        name, case.body = self._generate_cloud({"put_submap": "locate"}.get(route, route))
        if self.sample_bool(0.3):
            case.media_type, case.body = "multipart/form-data", {"file": case.body}
        return name

    def _generate_options(self, route: str, query: dict[str, Any]) -> dict[str, Any]:
        """Return a subset of `query`, with valid values for names and matrices, which the schema cannot describe."""
        choose = self.random.choice
        task = route if route in TASKS else choose([*TASKS]) if route == "analyze" else "locate"
        models = [model["name"] for model in self.models if model["task"] == task]
        generators = {
            "model": lambda: choose(models),
            "map": lambda: MAP_NAME,
            "tasks": lambda: ",".join(self.random.sample([*TASKS], choose([1, 2, len(TASKS)]))),
            "pose": self._generate_pose,
            "extrinsics": self._generate_pose,
            "poses": self._generate_trajectory,
            "intrinsics": self._generate_intrinsics,
            "near": lambda: _join_numbers([choose(EDGE_CASE_NUMBERS) for _ in range(choose([2, 3]))]),
            "category": lambda: choose(["chair", "LAMP", "mug"]),
            "prompt": lambda: choose(["leg,seat", "lid", "椅子, 背", "<|endoftext|>", "a b " * 15]),
            "filename": lambda: "",
        }
        required = {"analyze": ["tasks"], "put_submap": ["pose"]}.get(route, [])
        selected = {*required, *self.random.sample(sorted(query), min(len(query), self.random.randrange(5)))}
        options = {
            name: generators[name]() if name in generators and self.sample_bool(0.9) else query.get(name)
            for name in selected
        }
        if (route in TASKS or route == "put_submap") and self.sample_bool(0.3):
            # An unusual cloud is rejected if these must be estimated.
            options = {"units": "m", "up": "z"} | options
        if "locate" in str(options.get("tasks")):
            options["map"] = MAP_NAME
        return options | ({"replace": "true"} if route == "import_map" and self.sample_bool(0.8) else {})

    def _generate_pose(self) -> str:
        axes = np.roll(np.eye(3), self.random.choice([0, 0, 1, 2]), axis=0)
        translation = [self.random.choice(EDGE_CASE_NUMBERS) if self.sample_bool(0.3) else 0 for _ in range(3)]
        return _join_numbers(
            make_rigid_transform(make_yaw_rotation(self.random.uniform(0, 7)) @ axes, np.array(translation))[:3]
        )

    def _generate_trajectory(self) -> str:
        poses = self.clip.poses[:, :3].copy()
        poses[..., 3] *= self.random.choice(EDGE_CASE_NUMBERS) if self.sample_bool(0.5) else 1
        return _join_numbers(poses)

    def _generate_intrinsics(self) -> str:
        return _join_numbers(
            [self.random.choice([1, 90, 3000, 1e6]) if self.sample_bool(0.1) else n for n in self.clip.intrinsics]
        )

    def _generate_images(self) -> list[bytes]:
        images = self.clip.images
        noise = [b"P5 640 256 255\n" + self.rng.bytes(640 * 256) for _ in range(FRAME_COUNT)]
        mixed = [self.random.choice([*images, noise[0], self._corrupt_bytes(images[0])]) for _ in range(FRAME_COUNT)]
        return self.random.choice([images, images, images[::-1], images[:1] * FRAME_COUNT, images[:2], noise, mixed])

    def _generate_cloud(self, task: str) -> tuple[str, bytes]:
        source = task if task in TASKS and self.sample_bool(0.8) else self.random.choice([*TASKS])
        xyz, names = (
            self.clouds[source],
            self.random.sample([*DEGENERATE_CLOUDS], self.random.choice([0, 0, 1, 1, 1, 2])),
        )
        with np.errstate(all="ignore"):
            for name in names:
                xyz = make_degenerate_cloud(name, xyz, self.rng)
            return f"{source}'s cloud {names}", self._encode_cloud(xyz.astype(self.random.choice(["f4", "f8"])))

    def _encode_cloud(self, xyz: Array) -> bytes:
        variant, count = self.random.choice(["xyz"] * 4 + ["intensity", "colour", "mesh", "empty", "damaged"]), len(xyz)
        if variant == "mesh":
            faces = self.rng.integers(count, size=(self.random.choice([1, 500]), 3)).astype(np.int32)
            return ply.encode_ply(dict(zip("xyz", xyz.T, strict=True)), [], faces)
        if variant in ("intensity", "colour"):
            scale = self.random.choice([1, 255, np.nan, np.inf, *EDGE_CASE_NUMBERS])
            with np.errstate(all="ignore"):
                return encode_npy(
                    np.column_stack([xyz, self.rng.random((count, 3 if variant == "colour" else 1)) * scale])
                )
        content = encode_npy(xyz[: 0 if variant == "empty" and self.sample_bool(0.2) else None])
        return self._corrupt_bytes(content) if variant == "damaged" else content

    def _generate_map_archive(self) -> bytes:
        """Return a corrupt map archive, usually with a valid checksum so that it is stored and later calls read it."""
        if self.sample_bool(0.2):
            return self.random.choice([self.map_archive, self._corrupt_bytes(self.map_archive)])
        content = bytearray(self.map_archive[:-36])
        for _ in range(self.random.choice([1, 3, 30])):
            offset = int(len(content) ** self.random.random())  # the header and the submaps are at the two ends
            content[self.random.choice([offset, -offset])] = self.random.choice([0, 127, 255, offset % 256])
        return bytes(content) + self.map_archive[-36:-32] + hashlib.sha256(content).digest()

    def _corrupt_bytes(self, content: bytes) -> bytes:
        start = self.random.randrange(len(content))
        return content[:start] + self.random.choice([b"", self.rng.bytes(64) + content[start + 64 :]])


def _join_numbers(numbers: Any) -> str:
    return ",".join(map(str, np.ravel(numbers).tolist()))
