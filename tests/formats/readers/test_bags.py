from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats import read_cloud, read_file
from pointserve.formats.readers import bags
from tests.formats.recordings import (
    build_cloud_message,
    build_compressed_message,
    build_livox_message,
    encode_draco_columns,
    encode_unindexed_mcap,
    write_bag,
)

SCANS = np.random.default_rng(0).normal(size=(3, 40, 4)).astype(np.float32)
CONTAINERS = ["plain.bag", "bz2.bag", "lz4.bag", "sqlite", "mcap", "sqlite-zstd"]


def get_single_file(path):
    (file,) = bags.list_bag_files(path)
    return file


@pytest.mark.parametrize("container", CONTAINERS)
def test_topic_clouds_are_read_in_order(tmp_path, container):
    path = write_bag(tmp_path / container, {"/front": SCANS, "/rear": SCANS[:1] + 1})
    with bags.open_bag(path, "front") as bag:
        assert (bag.topic, bag.cloud_count) == ("/front", 3)
        assert np.array_equal([message.decode_cloud().to_array() for message in bag.messages], SCANS)
    upload = read_cloud(get_single_file(path).read_bytes(), topic="/front")
    assert np.array_equal(upload.to_array(), SCANS[0]) and "first of 3" in upload.warnings[0]
    assert np.array_equal(read_file(path, topic="/rear").to_array(), SCANS[0] + 1)
    for topic in (None, "/status"):
        with pytest.raises(InvalidInput, match="one of: '/front', '/rear'"):
            read_file(path, topic=topic)


def test_mcap_without_summary_is_read():
    assert np.array_equal(read_cloud(encode_unindexed_mcap(SCANS[0])).to_array(), SCANS[0])


def test_bag_without_clouds_lists_message_types(tmp_path):
    with pytest.raises(InvalidInput, match="std_msgs/msg/String"):
        read_file(write_bag(tmp_path / "plain.bag", {}))


@pytest.mark.parametrize("container", ["bz2.bag", "lz4.bag", "sqlite-zstd", "unindexed"])
def test_decompressed_size_is_limited(tmp_path, container):
    def check_limits(points, size=0):
        if size > 1 << 20:
            raise TooLarge("too large")

    zeros = np.zeros((1, 100_000, 4), np.float32)
    content = (
        encode_unindexed_mcap(zeros[0])
        if container == "unindexed"
        else get_single_file(write_bag(tmp_path / container, {"/a": zeros})).read_bytes()
    )
    assert len(content) < 100_000
    with pytest.raises(TooLarge):
        read_cloud(content, check_limits=check_limits)


@pytest.mark.parametrize("is_padded", [False, True])
def test_row_step_equal_to_data_size_is_corrected(tmp_path, is_padded):
    def build_message(store, scan):
        message = build_cloud_message(store, scan)
        data = message.data if is_padded else message.data.reshape(2, -1)[:, :-8].ravel()
        return replace(message, data=data, row_step=len(data))

    assert np.array_equal(read_file(write_bag(tmp_path / "mcap", {"/a": SCANS}, build_message)).to_array(), SCANS[0])


@pytest.mark.parametrize("container", ["plain.bag", "sqlite"])
@pytest.mark.parametrize("frame_id", ["", "abc", "livox", "livox_frame"])
def test_livox_messages_are_read_at_any_alignment(tmp_path, container, frame_id):
    scan = np.column_stack([SCANS[0, :, :3], np.arange(40, dtype=np.float32) / 252])
    cloud = read_file(write_bag(tmp_path / container, {"/a": [scan]}, partial(build_livox_message, frame_id=frame_id)))
    assert np.array_equal(cloud.xyz, scan[:, :3]) and np.array_equal(cloud.intensity, np.arange(40))
    assert (cloud.fields["offset_time"][-1], cloud.fields["tag"][-1], cloud.fields["line"][-1]) == (39_000, 16, 3)


@pytest.mark.parametrize("container", ["plain.bag", "mcap"])
@pytest.mark.parametrize("codec", ["zstd", "zlib", "gzip", "draco"])
def test_compressed_clouds_are_read(tmp_path, container, codec):
    path = write_bag(tmp_path / container, {"/a": SCANS}, partial(build_compressed_message, codec=codec))
    with bags.open_bag(path) as bag:
        assert np.array_equal([message.decode_cloud().to_array() for message in bag.messages], SCANS)


def test_unknown_codec_is_named_in_error(tmp_path):
    with pytest.raises(InvalidInput, match="'cloudini'"):
        read_file(write_bag(tmp_path / "mcap", {"/a": SCANS}, partial(build_compressed_message, codec="cloudini")))


def test_draco_cloud_keeps_float64_times_and_packed_colour(tmp_path):
    times, bgra = 1.7e9 + np.arange(40) * 1e-5, np.tile(np.uint8([30, 20, 10, 255]), (40, 1))

    def build_message(store, scan):
        message, field = build_compressed_message(store, scan, "draco"), store.types["sensor_msgs/msg/PointField"]
        data = np.frombuffer(encode_draco_columns([*scan.T, times, bgra]), np.uint8)
        fields = [*message.fields, field("timestamp", 20, 8, 1), field("rgb", 28, 7, 1)]
        return replace(message, fields=fields, point_step=32, compressed_data=data)

    cloud = read_file(write_bag(tmp_path / "mcap", {"/a": SCANS}, build_message))
    assert np.array_equal(cloud.fields["timestamp"], times) and (cloud.rgb == (10, 20, 30)).all()


@pytest.mark.parametrize("codec", ["zstd", "zlib", "draco"])
def test_compressed_cloud_size_is_checked(tmp_path, codec):
    sizes = []
    path = write_bag(tmp_path / "plain.bag", {"/a": SCANS}, partial(build_compressed_message, codec=codec))
    read_cloud(path.read_bytes(), check_limits=lambda points, size=0: sizes.append(size))
    assert sizes[-1] >= SCANS[0].nbytes


def test_point_cloud2_is_default_topic(tmp_path):
    def build_message(store, scan):
        return build_cloud_message(store, scan) if len(scan) == 40 else build_compressed_message(store, scan, "zstd")

    path = write_bag(tmp_path / "mcap", {"/points": SCANS, "/points/zstd": SCANS[:, :20]}, build_message)
    assert (len(read_file(path)), len(read_file(path, topic="/points/zstd"))) == (40, 20)
