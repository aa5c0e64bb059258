"""The soak test's clients. Every request has a fingerprint, and its sender knows the expected response.

A cloud's fingerprint is NaN rows at random indices. They must be returned unlabelled at those indices, among the
labels that an idle server gave the cloud. The fingerprint of a query or a map write is a random pose.
"""

import io
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from pointserve import errors
from pointserve.cloud import Array
from pointserve.geometry.poses import compute_pose_error, invert_pose
from pointserve.geometry.transforms import make_rigid_transform, make_yaw_rotation, transform_points
from pointserve_gateway.registry import get_task
from pointserve_placerec.store.archive import ArchiveReader
from pointserve_placerec.store.base import decode_poses
from pointserve_placerec.synthetic import generate_cloud
from pointserve_placerec.visual_odometry import synthetic as camera
from tests.support.servers import Server

# Each task's size fraction and options.
TASK_CASES: dict[str, tuple[float, dict[str, Any]]] = {
    "segment": (0.1, {}),
    "instances": (0.1, {}),
    "classify": (0.1, {}),
    "parts": (0.1, {"category": "chair"}),
}
MAP_NAME = "town"
SUBMAPS_PER_CLIENT = 4
NAN_ROW_COUNTS = (8, 8, 8, 100_000)  # per fingerprint; a high count makes a large request that is cheap to compute


class MismatchedResponse(Exception):
    """A response does not match its request."""


class LostWrite(Exception):
    """The map does not reflect the acknowledged writes."""


def check_match(condition: object, description: object) -> None:
    if not condition:
        raise MismatchedResponse(description)


def encode_npy(points: Array) -> bytes:
    np.save(file := io.BytesIO(), points)
    return file.getvalue()


class SoakClient:
    """One thread's client. The map is shared, but only this client writes its submaps, so it knows their state."""

    def __init__(self, client_index: int, server: Server, directory: Path, on_write: Callable[[], None]) -> None:
        self.key, self.rng, self.on_write = f"client-{client_index}", np.random.default_rng(client_index), on_write
        self.port, self.file = server.port, directory / f"{self.key}.psmap"
        self.client = server.create_client(self.key, retries=0)
        headers = {"Authorization": f"Bearer {self.key}"}
        self.http = httpx.Client(base_url=server.url, headers=headers, timeout=120, trust_env=False)
        self.clouds = {
            task: get_task(task).generate_cloud(size_fraction).to_array().copy()
            for task, (size_fraction, _) in TASK_CASES.items()
        }
        for points in self.clouds.values():
            points[:, :3] *= 1 + 0.04 * client_index * np.array(
                [1, -1, 0.5], points.dtype
            )  # makes each client's clouds distinct
        self.expected = {task: self._call_task(task, points, "grpc") for task, points in self.clouds.items()}
        self.submap_clouds = {
            f"{self.key}-{i}": generate_cloud(0.4, 100 * client_index + i).xyz for i in range(SUBMAPS_PER_CLIENT)
        }
        # Each submap's possible poses, with None for absent. An unacknowledged write leaves more than one.
        self.possible_poses: dict[str, list[Array | None]] = {id: [None] for id in self.submap_clouds}
        self.write_count, self.clip = 0, camera.generate_clip(8, seed=client_index)
        street = make_rigid_transform(np.eye(3), np.array([10.0, 0, 1.7]))
        self.client.put_submap(
            f"{self.key} street", "street", camera.generate_scene(client_index) - street[:3, 3], street
        )
        self.expected_clip_pose = self._locate_clip()
        self._put_submap(next(iter(self.submap_clouds)))

    def choose_operation(self) -> Callable[[], None]:
        weights = {
            self.send_inference: 12,
            self.send_stream: 2,
            self.send_analyze: 2,
            self.send_inspect: 1,
            self.put_submap: 3,
            self.delete_submap: 1,
        }
        weights |= {
            self.locate_scan: 3,
            self.locate_clip: 0.2,
            self.decode_submap: 0.5,
            self.verify_map: 1,
            self.export_map: 1,
        }
        weights |= {self.send_bad_input: 3, self.disconnect_early: 3}
        return list(weights)[self.rng.choice(len(weights), p=np.array([*weights.values()]) / sum(weights.values()))]

    def send_inference(self) -> None:
        task = self._choose_item(TASK_CASES)
        points, nan_indices = self._make_fingerprinted_cloud(task)
        self._check_response(task, self._call_task(task, points, self._choose_item(["rest", "grpc"])), nan_indices)

    def send_stream(self) -> None:
        task = self._choose_item(TASK_CASES)
        frames = {int(self.rng.integers(2**60)): self._make_fingerprinted_cloud(task) for _ in range(4)}
        invalid_id = self._choose_item(frames)
        sent = [(id, points[:, :2] if id == invalid_id else points) for id, (points, _) in frames.items()]
        results = list(self.client.stream(sent, task=task, **TASK_CASES[task][1]))
        check_match([result.frame_id for result in results] == [*frames], "a stream's frames")
        for result in results:
            if result.frame_id == invalid_id:
                check_match(isinstance(result.error, errors.InvalidInput), "a bad frame")
            else:
                self._check_response(task, _to_dict(result), frames[result.frame_id][1])

    def send_analyze(self) -> None:
        points, nan_indices = self._make_fingerprinted_cloud("parts")
        tasks, options = ["classify", "parts"], TASK_CASES["parts"][1]
        if self.rng.random() < 0.5:
            responses = {
                task: _to_dict(result) for task, result in self.client.analyze(points, tasks, **options).items()
            }
        else:
            responses = self._request_json("POST", "/v1/analyze", points, tasks=",".join(tasks), **options)
        for task in tasks:
            if error := responses[task].get("error"):
                raise errors.create_error(error["code"], error["detail"])
            self._check_response(task, responses[task], nan_indices)

    def send_inspect(self) -> None:
        points, _ = self._make_fingerprinted_cloud("segment")
        points = points[: self.rng.integers(1000, len(points))]
        response = self._request_json("POST", "/v1/inspect", points)
        check_match(
            (response["points"], response["finite_points"]) == (len(points), np.isfinite(points[:, 0]).sum()), "inspect"
        )

    def put_submap(self) -> None:
        self.verify_map()  # a second write would hide a lost one
        self._put_submap(self._choose_item(self.submap_clouds))

    def delete_submap(self) -> None:
        self.verify_map()
        if self.possible_poses[id := self._choose_item(self.submap_clouds)][0] is not None:
            self._record_write(id, None, lambda: self.client.delete_submap(MAP_NAME, id))

    def verify_map(self) -> None:
        self._reconcile_poses(self.client.submaps(MAP_NAME))

    def export_map(self) -> None:
        if self.rng.random() < 0.5:
            self.client.export_map(MAP_NAME, self.file)
        else:
            self.file.write_bytes(self._send_http("GET", f"/v1/maps/{MAP_NAME}/export").content)
        reader = ArchiveReader()
        submaps = reader.feed(self.file.read_bytes())
        reader.finish()
        self._reconcile_poses({submap.id: decode_poses([submap.record])[0, :3, 3] for submap in submaps})
        summary = self.client.import_map(f"{self.key} copy", self.file, replace=True)
        check_match((summary["name"], summary["submaps"]) == (f"{self.key} copy", len(submaps)), "an import")

    def locate_scan(self) -> None:
        self.verify_map()
        id, sensor = self._choose_item(self.submap_clouds), self._sample_pose(2)
        (pose,), scan = self.possible_poses[id], transform_points(self.submap_clouds[id][::2], invert_pose(sensor))
        if (mode := self._choose_item(["rest", "grpc", "stream"])) == "rest":
            response = self._request_json("POST", f"/v1/maps/{MAP_NAME}/locate", scan)
        elif mode == "grpc":
            response = self.client.locate(MAP_NAME, scan).details
        else:
            (response,) = map(_to_dict, self.client.stream([scan], task="locate", map=MAP_NAME))
        check_match(response["located"] == (pose is not None), f"{id} located: {response['reason']}")
        if pose is not None:
            metres, degrees = compute_pose_error(np.array(response["matches"][0]["pose"]), pose @ sensor)
            check_match(response["matches"][0]["submap"] == id and metres < 0.3 and degrees < 2, f"the pose in {id}")

    def locate_clip(self) -> None:
        check_match(compute_pose_error(self._locate_clip(), self.expected_clip_pose)[0] < 0.01, "a clip's pose")

    def decode_submap(self) -> None:
        self.verify_map()
        if (pose := self.possible_poses[id := self._choose_item(self.submap_clouds)][0]) is not None:
            stored = self.client.submap(MAP_NAME, id)
            cells = [
                {*map(tuple, xyz[xyz[:, 2] > 0, :2][::9] // 1)} for xyz in (stored["points"], self.submap_clouds[id])
            ]
            check_match(np.array_equal(stored["pose"], pose) and len(cells[1] - cells[0]) < 0.2 * len(cells[1]), id)

    def send_bad_input(self) -> None:
        task, token = self._choose_item(TASK_CASES), f"x{self.rng.integers(2**60)}"
        points, options = self.clouds[task], TASK_CASES[task][1]
        cases: list[tuple[str, Callable[[], object]]] = [
            (token, lambda: self._request_json("POST", f"/v1/{task}", points, **{token: 1})),
            (token, lambda: getattr(self.client, task)(points, units=token, **options)),
            (token, lambda: self.client.locate(token, points)),
            ("", lambda: self._send_http("POST", f"/v1/{task}", encode_npy(points)[:-99], **options)),
            ("", lambda: getattr(self.client, task)(np.full_like(points, np.nan), **options)),
            (
                "",
                lambda: self.client.put_submap(MAP_NAME, self._choose_item(self.submap_clouds), points[:3], np.eye(4)),
            ),
            (
                "",
                lambda: self._send_http("PUT", f"/v1/maps/{MAP_NAME}", b"\x89PSMAP\r\n" + token.encode(), replace=True),
            ),
        ]
        expected_text, send = self._choose_item(cases)
        try:
            send()
        except (errors.InvalidInput, errors.NotFound) as error:
            check_match(expected_text in str(error), f"an error of another request: {error}")
        else:
            raise MismatchedResponse("invalid input was accepted")

    def disconnect_early(self) -> None:
        """Disconnect during an upload, an inference, a stream or a download."""
        points, mode = self._make_fingerprinted_cloud("segment")[0], self.rng.integers(5)
        if mode == 0:
            try:
                self.client.segment(points, timeout=self.rng.uniform(0.001, 0.01))
            except errors.DeadlineExceeded:
                return
        elif mode == 1:
            for _ in self.client.stream([points] * 4):
                return
        else:
            line, body = (
                ("POST /v1/segment", encode_npy(points)) if mode < 4 else (f"GET /v1/maps/{MAP_NAME}/export", b"")
            )
            headers = f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(
                    f"{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body[: None if mode > 2 else 999]
                )
                connection.recv(0 if body else 1)

    def _put_submap(self, id: str) -> None:
        pose, points = self._sample_pose(1e6), self.submap_clouds[id]

        def send() -> None:
            if self.rng.random() < 0.5:
                response = self.client.put_submap(MAP_NAME, id, points, pose).details
            else:
                text = ",".join(map(str, pose[:3].ravel().tolist()))
                response = self._request_json("PUT", f"/v1/maps/{MAP_NAME}/submaps/{id}", points, pose=text)
            check_match(response["id"] == id, "a write's acknowledgement")

        self._record_write(id, pose, send)

    def _record_write(self, id: str, pose: Array | None, send: Callable[[], None]) -> None:
        self.possible_poses[id].append(pose)
        send()
        self.possible_poses[id], self.write_count = [pose], self.write_count + 1
        self.on_write()

    def _reconcile_poses(self, positions: dict[str, Array]) -> None:
        for id, poses in self.possible_poses.items():
            position = positions.get(id)
            matching_poses = [
                p for p in poses if (position is None if p is None else np.array_equal(p[:3, 3], position))
            ]  # type: ignore[arg-type]
            self.possible_poses[id] = matching_poses[:1] or poses
            if not matching_poses:
                raise LostWrite(f"{id} is at {position}")

    def _locate_clip(self) -> Array:
        images, intrinsics, height, _ = self.clip
        response = self.client.locate(f"{self.key} street", images=images, intrinsics=intrinsics, camera_height=height)
        return np.array(response.matches[0]["pose"])

    def _make_fingerprinted_cloud(self, task: str) -> tuple[Array, Array]:
        nan_indices = np.sort(self.rng.integers(len(self.clouds[task]), size=self._choose_item(NAN_ROW_COUNTS)))
        return np.insert(self.clouds[task], nan_indices, np.nan, axis=0), nan_indices

    def _check_response(self, task: str, response: dict[str, Any], nan_indices: Array) -> None:
        if task == "classify":
            actual, expected = (
                [(entry["class"], entry["score"]) for entry in response_body["top"]]
                for response_body in (response, self.expected[task])
            )
            check_match(
                actual[0][0] == expected[0][0] and abs(actual[0][1] - expected[0][1]) < 2e-4, f"{actual} for {expected}"
            )
        for name in {"labels", "instance_ids"} & self.expected[task].keys():
            check_match(
                np.array_equal(response[name], np.insert(self.expected[task][name], nan_indices, -1)),
                f"{task}'s {name}",
            )

    def _call_task(self, task: str, points: Array, mode: str) -> dict[str, Any]:
        if mode == "rest":
            return self._request_json("POST", f"/v1/{task}", points, **TASK_CASES[task][1])
        return _to_dict(getattr(self.client, task)(points, **TASK_CASES[task][1]))

    def _request_json(self, method: str, path: str, points: Array, **query: Any) -> dict[str, Any]:
        return dict(self._send_http(method, path, encode_npy(points), **query).json())

    def _send_http(self, method: str, path: str, content: bytes = b"", **query: Any) -> httpx.Response:
        try:
            response = self.http.request(method, path, content=content, params=query)
        except httpx.RemoteProtocolError as error:  # an export is truncated if its store is killed
            raise errors.Unavailable(str(error)) from None
        if response.is_error:
            raise errors.create_error(response.json()["code"], response.json()["detail"])
        return response

    def _sample_pose(self, max_offset_m: float) -> Array:
        return make_rigid_transform(
            make_yaw_rotation(self.rng.uniform(0, 2 * np.pi)),
            self.rng.uniform(-max_offset_m, max_offset_m, 3) * [1, 1, 0],
        )

    def _choose_item(self, items: Any) -> Any:
        return list(items)[self.rng.integers(len(items))]


def _to_dict(result: Any) -> dict[str, Any]:
    if result.error:
        raise result.error
    return {**result.details, **result.arrays}
