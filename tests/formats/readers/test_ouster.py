"""Recordings of Ouster packets, encoded by ouster-sdk."""

import json
import sys

import numpy as np
import pytest
from ouster.sdk import core, pcap

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import list_cloud_files, read_cloud, read_file
from pointserve.formats.readers import bags
from tests.formats.recordings import PACKET, STRING_TYPE, write_bag


def build_sensor_info(serial_number=1234, port=7502):
    info = core.SensorInfo.from_default(core.LidarMode._512x10)
    info.format.udp_profile_lidar = info.config.udp_profile_lidar = core.UDPProfileLidar.RNG19_RFL8_SIG16_NIR16
    info.sn, info.init_id, info.config.udp_port_lidar, info.config.udp_port_imu = serial_number, 7, port, port + 1
    return core.SensorInfo(info.to_json_string())


def build_frame(info, frame_id):
    rng, frame = np.random.default_rng(frame_id), core.LidarFrame(info)
    frame.field("RANGE")[:] = rng.integers(2000, 50_000, (info.h, info.w)) * (rng.random((info.h, info.w)) > 0.1)
    frame.field("REFLECTIVITY")[:] = rng.integers(256, size=(info.h, info.w))
    frame.field("SIGNAL")[:] = rng.integers(5000, size=(info.h, info.w))
    frame.frame_id, frame.status[:], frame.measurement_id[:] = frame_id, 1, np.arange(info.w)
    frame.timestamp[:] = 10**18 + frame_id
    frame.packet_timestamp[:] = 10**9 * frame_id
    return frame


def encode_packets(info, frames):
    packet_format = core.PacketFormat(info)
    return [packet for frame in frames for packet in core.frame_to_packets(frame, packet_format, info.init_id, info.sn)]


INFO = build_sensor_info()
FRAMES = [build_frame(INFO, frame_id) for frame_id in (1, 2, 3)]


def write_capture(directory, packets):
    pcap.record(packets, str(path := directory / "drive.pcap"))
    path.with_suffix(".json").write_text(INFO.to_json_string())
    return path


def write_packet_bag(path, metadata, padding=b""):
    def build_message(store, value):
        if isinstance(value, str):
            return store.types[STRING_TYPE](value)
        return store.types[PACKET](np.frombuffer(value.buf.tobytes() + padding, np.uint8))

    topics = {"/os/lidar_packets": encode_packets(INFO, FRAMES)} | ({"/os/metadata": [metadata]} if metadata else {})
    return write_bag(path, topics, build_message)


def assert_matches_frame(cloud, frame):
    has_return = core.destagger(INFO, frame.field("RANGE")).ravel() > 0
    expected = core.destagger(INFO, core.XYZLut(INFO)(frame)).reshape(-1, 3)
    assert np.allclose(cloud.xyz[has_return], expected[has_return], atol=1e-5)
    assert np.isnan(cloud.xyz[~has_return]).all()
    assert np.array_equal(cloud.intensity, core.destagger(INFO, frame.field("REFLECTIVITY")).ravel())
    assert np.array_equal(cloud.fields["signal"], core.destagger(INFO, frame.field("SIGNAL")).ravel())
    assert (cloud.fields["timestamp"] == 10**18 + frame.frame_id).all()


@pytest.mark.parametrize("container", ["pcap", "plain.bag", "mcap", "sidecar.bag"])
def test_every_frame_is_decoded(tmp_path, container):
    if container == "pcap":
        packets = encode_packets(INFO, FRAMES)
        packets[31], packets[32] = packets[32], packets[31]  # reordered at a frame boundary
        path = write_capture(tmp_path, packets)
    elif container == "sidecar.bag":
        path = write_packet_bag(tmp_path / container, None, padding=b"\0")
        with pytest.raises(InvalidInput, match="no sensor metadata on '/os/metadata'"):
            read_file(path)
        path.with_suffix(".json").write_text(INFO.to_json_string())
    else:
        path = write_packet_bag(tmp_path / container, INFO.to_json_string())
        assert_matches_frame(read_cloud(bags.list_bag_files(path)[0].read_bytes()), FRAMES[0])
    with bags.open_bag(path) as bag:
        assert bag.cloud_count == 3
        for message, frame in zip(bag.messages, FRAMES, strict=True):
            assert_matches_frame(message.decode_cloud(), frame)


def test_incomplete_frame_has_nan_rows_and_warning(tmp_path):
    cloud = read_file(write_capture(tmp_path, encode_packets(INFO, FRAMES[:1])[8:]))
    assert np.isfinite(cloud.xyz[:, 0]).sum() == np.count_nonzero(FRAMES[0].field("RANGE")[:, 128:])
    assert "384 of its 512 columns" in cloud.warnings[0]


def test_topic_selects_sensor_in_capture(tmp_path):
    other = build_sensor_info(5678, 7504)
    pcap.record(encode_packets(INFO, FRAMES[:1]), str(path := tmp_path / "drive.pcap"))
    pcap.record(encode_packets(other, FRAMES[1:2]), str(second := tmp_path / "other.pcap"), lidar_port=7504)
    path.write_bytes(path.read_bytes() + second.read_bytes()[24:])
    for index, info in enumerate((INFO, other)):
        (tmp_path / f"drive_{index}.json").write_text(info.to_json_string())
    assert list_cloud_files(tmp_path) == [path]
    assert_matches_frame(read_file(path, topic="drive_1"), FRAMES[1])
    with pytest.raises(InvalidInput, match="one of: 'drive_0', 'drive_1'"):
        read_file(path)


def test_undecodable_capture_is_rejected_with_remedy(tmp_path, monkeypatch):
    path = write_capture(tmp_path, encode_packets(INFO, FRAMES[:1]))
    for filename in ("", "drive.pcap"):
        with pytest.raises(InvalidInput, match=r"NAME\.pcap beside NAME\.json"):
            read_cloud(path.read_bytes(), filename)
    path.with_suffix(".json").write_text(build_sensor_info(99).to_json_string())
    with pytest.raises(InvalidInput, match="serial number 99"):
        read_file(path)
    monkeypatch.setitem(sys.modules, "ouster.sdk.core", None)
    with pytest.raises(InvalidInput, match=r"pip install '\.\[ouster\]'"):
        read_file(path)
    path.with_suffix(".json").unlink()
    with pytest.raises(InvalidInput, match=r"'drive\.json' is not beside it"):
        read_file(path)


def test_frame_size_is_checked_before_allocation(tmp_path):
    def check_limits(points, size=0):
        if points:
            raise TooLarge(f"{points} points")

    with pytest.raises(TooLarge, match=r"^32768 points"):
        read_cloud(write_packet_bag(tmp_path / "a.bag", INFO.to_json_string()).read_bytes(), check_limits=check_limits)
    metadata = json.loads(INFO.to_json_string())
    metadata["lidar_data_format"]["columns_per_frame"] = 10**9
    with pytest.raises(InvalidInput, match="columns_per_frame"):
        read_file(write_packet_bag(tmp_path / "b.bag", json.dumps(metadata)))


@pytest.mark.parametrize(
    ("name", "point_count", "return_count", "range_bounds"),
    [
        ("OS-1-32-G_v2.1.1_1024x10.pcap", 32_768, 27_310, (2440, 204_288)),
        ("512x10_raw.bag", 65_536, 28_751, (240, 11_864)),
    ],
)
def test_real_recordings_match_expected_values(data, name, point_count, return_count, range_bounds):
    cloud = read_file(data / "cases" / name)
    has_return = np.isfinite(cloud.xyz).all(axis=1)
    ranges = cloud.fields["range"][has_return]
    assert (len(cloud), len(ranges), cloud.warnings) == (point_count, return_count, ())
    assert (ranges.min(), ranges.max()) == range_bounds
    assert np.allclose(np.linalg.norm(cloud.xyz[has_return], axis=1), ranges / 1000, atol=0.05)
