"""Reader for the clouds of one topic in a ROS 1 bag, MCAP file, ROS 2 database or Ouster packet capture."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pointserve.cloud import Array, Cloud, check_byte_count
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.readers.bags import containers, ouster
from pointserve.formats.readers.bags.compression import ByteCounter
from pointserve.formats.readers.bags.messages import POINT_CLOUD_TYPE, Message, find_row_reader
from pointserve.formats.readers.source import LimitCheck, Source, check_default_limits, wrap_library_errors

SUFFIXES = (".bag", ".mcap", ".db3", *ouster.CAPTURE_SUFFIXES)
_OPENERS = {b"#ROS": containers.open_ros1, b"\x89MCA": containers.open_mcap, b"SQLi": containers.open_sqlite}
_STRING_TYPE = "std_msgs/msg/String"


class BagReader(NamedTuple):
    topic: str
    cloud_count: int
    messages: Iterator[Message | ouster.OusterFrame]
    # Every topic of the bag, and a reader of one. Read the others before `messages`: they share one open file.
    container: containers.Container = containers.Container([], lambda *_: iter(()))


def read_bag(source: Source) -> Cloud:
    """Read the first cloud of an in-memory bag."""
    with _open_bag_files([source.data], source.topic, source.count_bytes, []) as bag:
        return _decode_first_cloud(bag, source.check_limits)


def read_first_cloud(path: Path, topic: str | None) -> Cloud:
    with open_bag(path, topic) as bag:
        return _decode_first_cloud(bag, check_default_limits)


def _decode_first_cloud(bag: BagReader, check_limits: LimitCheck) -> Cloud:
    topic, cloud_count, messages, _ = bag
    if (first_message := next(messages, None)) is None:
        raise InvalidInput(
            f"the bag is truncated or damaged: it lists clouds on {quote_truncated(topic)}, and has none"
        )
    warning = (
        f"read the first of {cloud_count:,} clouds on {quote_truncated(topic)}; "
        "to process them all, use the command line with -o DIRECTORY"
    )
    cloud = first_message.decode_cloud(check_limits)
    return replace(cloud, warnings=(warning,) * (cloud_count > 1) + cloud.warnings)


def list_bag_files(path: Path) -> list[Path]:
    """Return the files of the bag at `path` in order, or [] if it is not a bag. A ROS 2 bag is a directory."""
    if not (path / "metadata.yaml").is_file():
        return [path] if path.suffix.lower() in SUFFIXES and path.is_file() else []
    files = (file for file in path.glob("[!.]*") if file.suffix in SUFFIXES and not is_capture(file))
    return sorted(files, key=lambda file: (len(file.name), file.name))


def is_capture(path: Path) -> bool:
    return path.suffix.lower() in ouster.CAPTURE_SUFFIXES and path.is_file()


@contextmanager
def open_bag(path: Path, topic: str | None = None) -> Iterator[BagReader]:
    """Open the bag or packet capture at `path`. It may have any length: only one chunk is in memory at a time."""
    metadata_files = ouster.find_metadata_files(path.absolute())
    if is_capture(path):
        yield _open_capture(path, topic, metadata_files)
    else:
        with _open_bag_files(list(list_bag_files(path)), topic, check_byte_count, metadata_files) as bag:
            yield bag


@contextmanager
def _open_bag_files(
    files: list[Path | memoryview], topic: str | None, count_bytes: ByteCounter, metadata_files: list[Path]
) -> Iterator[BagReader]:
    with ExitStack() as stack:
        with wrap_library_errors("bag"):
            open_containers = [_open_container(file, count_bytes, stack) for file in files]
        topics = [entry for container in open_containers for entry in container.topics if entry.message_count]
        name, message_type = _select_topic(topics, topic)

        def iter_messages(name: str, message_type: str) -> Iterator[Message]:
            with wrap_library_errors("bag"):
                for container in open_containers:
                    if any(entry[:2] == (name, message_type) and entry.message_count for entry in container.topics):
                        yield from container.iter_messages(name, message_type)

        def iter_payloads() -> Iterator[Array]:
            return (
                message.deserialize_as("pointserve/msg/PacketMsg").buf for message in iter_messages(name, message_type)
            )

        if find_row_reader(message_type):
            cloud_count = sum(entry.message_count for entry in topics if entry[:2] == (name, message_type))
            yield BagReader(
                name, cloud_count, iter_messages(name, message_type), containers.Container(topics, iter_messages)
            )
        else:
            metadata_topic = name[: name.rfind("/") + 1] + "metadata"
            metadata = _read_metadata(
                next(iter_messages(metadata_topic, _STRING_TYPE), None), metadata_files, metadata_topic
            )
            yield _open_packets(name, ouster.OusterDecoder(metadata), iter_payloads, "bag")


def _read_metadata(message: Message | None, metadata_files: list[Path], topic: str) -> str:
    if message:
        with wrap_library_errors("bag"):
            return str(message.deserialize_as(_STRING_TYPE).data)
    if len(metadata_files) == 1:
        return ouster.read_metadata_file(metadata_files[0])
    raise InvalidInput(
        f"the bag has Ouster packets but no sensor metadata on {quote_truncated(topic)}; save the metadata as "
        "NAME.json beside NAME.bag, and pass the bag to the pointserve command, with or without --server"
    )


def _open_capture(path: Path, topic: str | None, metadata_files: list[Path]) -> BagReader:
    """Open a packet capture. Each of `metadata_files` describes one sensor, and its stem is the topic name."""
    if not metadata_files:
        raise InvalidInput(
            f"a packet capture is decoded with its Ouster sensor's metadata, and "
            f"{quote_truncated(path.stem + '.json')} is not beside it; for another maker's sensor, "
            "convert the capture to a bag or to PCD with that maker's tools"
        )
    names = [metadata_file.stem for metadata_file in metadata_files]
    name = _match_topic(names, topic if len(names) > 1 else None)
    decoders = [ouster.OusterDecoder(ouster.read_metadata_file(metadata_file)) for metadata_file in metadata_files]
    index = names.index(name)
    return _open_packets(name, decoders[index], partial(ouster.iter_capture_payloads, path, decoders, index), "pcap")


def _open_packets(
    topic: str, decoder: ouster.OusterDecoder, iter_payloads: Callable[[], Iterator[Array]], format_name: str
) -> BagReader:
    def iter_frames() -> Iterator[ouster.OusterFrame]:
        with wrap_library_errors(format_name):
            yield from decoder.group_frames(iter_payloads())

    if not (frame_count := sum(1 for _ in iter_frames())):
        raise InvalidInput(
            f"no lidar packet of the {format_name} file matches the Ouster metadata, which gives serial number "
            f"{decoder.info.sn}, initialisation id {decoder.info.init_id} and "
            f"{decoder.packet_format.lidar_packet_size:,} bytes per packet; "
            "use the metadata that was saved with this recording"
        )
    return BagReader(topic, frame_count, iter_frames())


def _open_container(
    path_or_data: Path | memoryview, count_bytes: ByteCounter, stack: ExitStack
) -> containers.Container:
    file = stack.enter_context(containers.open_stream(path_or_data))
    if (opener := _OPENERS.get(file.read(4))) is None:
        raise ValueError("it has no ROS 1, MCAP or SQLite signature")
    file.seek(0)
    return opener(path_or_data, file, count_bytes, stack)


def _select_topic(topics: list[containers.Topic], requested: str | None) -> tuple[str, str]:
    """Return the topic's name and message type. PointCloud2 is the default, as drivers publish the others beside it."""
    readable = {
        topic.name: topic.message_type
        for topic in topics
        if find_row_reader(topic.message_type) or ouster.is_lidar_packet_topic(topic.name, topic.message_type)
    }
    if not readable:
        message_types = ", ".join(map(quote_truncated, sorted({topic.message_type for topic in topics})[:12]))
        raise InvalidInput(
            "the bag has no PointCloud2, CompressedPointCloud2, Livox CustomMsg or Ouster lidar packet; "
            f"it has: {message_types or 'nothing'}"
        )
    preferred = {topic.name: topic.message_type for topic in topics if topic.message_type == POINT_CLOUD_TYPE}
    if requested is None and len(preferred) == 1:
        return preferred.popitem()
    name = _match_topic(sorted(readable), requested)
    return name, (readable | preferred)[name]


def _match_topic(names: list[str], requested: str | None) -> str:
    matches = [name for name in names if requested is None or name.lstrip("/") == requested.lstrip("/")]
    if len(matches) != 1:
        problem = (
            "the bag has clouds on several topics"
            if requested is None
            else f"{quote_truncated(requested)} has no clouds"
        )
        raise InvalidInput(f"{problem}; pass `topic`, one of: {', '.join(map(quote_truncated, names[:12]))}")
    return matches[0]
