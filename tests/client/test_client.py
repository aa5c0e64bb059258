import asyncio
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.message import DecodeError

from pointserve import AsyncClient, Client, errors
from pointserve.v1 import pointserve_pb2 as pb
from pointserve.v1.wire import encode_field, split_fields
from tests.support.servers import ROOT, find_free_port


def test_client_accepts_any_array_layout_and_dtype(server, segment, scan):
    expected = segment(scan).labels
    structured = np.rec.fromarrays(scan.T, names="x,y,z,intensity")
    with server.create_client() as client:
        for points in (
            scan.astype(np.float64),
            np.asfortranarray(scan),
            np.repeat(scan, 2, axis=1)[:, ::2],
            structured,
            scan[None],
        ):
            assert np.array_equal(client.segment(points).labels, expected)
        for invalid_scan in (scan.T, scan[:, :2], scan[:0], None, [[1, 2, 3], [1]]):
            with pytest.raises(errors.InvalidInput):
                client.segment(invalid_scan)


def test_async_client_retries_when_server_is_busy(server, segment, scan):
    async def send_requests():
        async with AsyncClient(server.address) as client:
            assert (await client.models())[0]["task"] == "segment"
            return await asyncio.gather(*(client.segment(scan, votes=4, confidence=True) for _ in range(8)))

    assert all(np.array_equal(result.labels, segment(scan, votes=4).labels) for result in asyncio.run(send_requests()))


def test_retries_stop_at_deadline(scan):
    with Client(f"127.0.0.1:{find_free_port()}", retries=10**9, timeout=0.3) as client:
        with pytest.raises((errors.Unavailable, errors.DeadlineExceeded)):
            client.segment(scan)


def test_generated_code_matches_proto(tmp_path):
    command = ["-m", "grpc_tools.protoc", "-Iprotos", f"-o{tmp_path / 'set'}", "pointserve/v1/pointserve.proto"]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    (descriptor,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in descriptor.message_type:
        for field in (field for message_type in (message, *message.nested_type) for field in message_type.field):
            field.ClearField("json_name")
    assert descriptor.SerializeToString() == pb.DESCRIPTOR.serialized_pb


def test_split_fields_matches_protobuf_parser():
    rng = np.random.default_rng(0)

    def parse_request(content):
        try:
            return pb.Request.FromString(content)
        except DecodeError:
            return None

    for _ in range(2000):
        cloud, *images = (rng.bytes(size) for size in rng.choice([0, 1, 127, 128, 20_000], rng.integers(1, 4)))
        request = pb.Request(cloud=cloud, filename="a" * rng.integers(3), images=images)
        content = bytearray(request.SerializeToString())
        if is_corrupted := rng.random() < 0.5 and len(content):
            content[rng.integers(min(len(content), 10))] = rng.integers(256)
            del content[rng.integers(2 * len(content)) :]
        contents, remainder = split_fields(bytes(content), 1, 4)
        assert is_corrupted or (b"".join(contents[1]), contents[4]) == (cloud, images)
        encoded_parts = [
            part for number, views in contents.items() for view in views for part in encode_field(number, [view])
        ]
        assert parse_request(b"".join([*encoded_parts, remainder])) == parse_request(bytes(content))
