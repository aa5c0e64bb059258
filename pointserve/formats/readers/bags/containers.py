"""Readers for the three containers of ROS messages: ROS 1 bag, MCAP and SQLite.

Their libraries put no limit on a chunk's decompressed size, so `decompress_bounded` replaces their decompressors.
"""

import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

from pointserve.cloud import MAX_BYTES
from pointserve.formats.readers.bags.compression import ByteCounter, decompress_bounded
from pointserve.formats.readers.bags.messages import Message, normalize_message_type
from pointserve.formats.readers.source import to_file_object


class Topic(NamedTuple):
    name: str
    message_type: str
    message_count: int


class Container(NamedTuple):
    topics: list[Topic]
    iter_messages: Callable[[str, str], Iterator[Message]]  # takes a topic name and a message type


def open_stream(path_or_data: Path | memoryview) -> BinaryIO:
    return path_or_data.open("rb") if isinstance(path_or_data, Path) else to_file_object(path_or_data)


def open_ros1(_: object, file: BinaryIO, count_bytes: ByteCounter, stack: ExitStack) -> Container:
    from rosbags.rosbag1 import Reader

    reader = Reader(Path(__file__))  # the constructor requires an existing path, and does not open it
    reader.path = SimpleNamespace(open=lambda _: file)
    stack.enter_context(reader)
    for position, chunk in reader.chunks.items():
        reader.chunks[position] = chunk._replace(decompressor=partial(decompress_bounded, count_bytes=count_bytes))

    def iter_messages(topic: str, message_type: str) -> Iterator[Message]:
        if connections := [
            connection
            for connection in reader.connections
            if (connection.topic, connection.msgtype) == (topic, message_type)
        ]:
            yield from (Message(content, "ros1", message_type) for *_, content in reader.messages(connections))

    return Container(
        [Topic(connection.topic, connection.msgtype, connection.msgcount) for connection in reader.connections],
        iter_messages,
    )


def open_mcap(_: object, file: BinaryIO, count_bytes: ByteCounter, __: ExitStack) -> Container:
    from mcap import records
    from mcap.reader import SeekingReader
    from mcap.stream_reader import StreamReader, breakup_chunk

    def iter_records() -> Iterator[Any]:
        file.seek(0)
        for record in StreamReader(file, emit_chunks=True, record_size_limit=MAX_BYTES).records:
            if isinstance(record, records.Chunk):
                if record.compression:
                    record.data, record.compression = decompress_bounded(record.data, count_bytes), ""
                if record.uncompressed_crc not in (0, zlib.crc32(record.data)):
                    raise ValueError("a chunk fails its checksum")
                yield from breakup_chunk(record)
            else:
                yield record

    signature = file.read(8)
    if file.seek(-8, io.SEEK_END) and file.read(8) != signature:
        raise ValueError("it has no footer; `mcap recover` may repair it")
    file.seek(0)
    summary = SeekingReader(file, record_size_limit=MAX_BYTES).get_summary()
    if summary and summary.statistics and summary.statistics.channel_message_counts and summary.schemas:
        schemas, channels, counts = summary.schemas, summary.channels, summary.statistics.channel_message_counts
    else:  # the summary is optional
        schemas, channels, counts = {}, {}, Counter()
        for record in iter_records():
            if isinstance(record, records.Message):
                counts[record.channel_id] += 1
            elif isinstance(record, records.Schema | records.Channel):
                (schemas if isinstance(record, records.Schema) else channels)[record.id] = record
    message_types = {
        channel_id: normalize_message_type(schemas[channel.schema_id].name) if channel.schema_id else ""
        for channel_id, channel in channels.items()
    }

    def iter_messages(topic: str, message_type: str) -> Iterator[Message]:
        encodings = {
            channel_id: channel.message_encoding
            for channel_id, channel in channels.items()
            if (channel.topic, message_types[channel_id]) == (topic, message_type)
        }
        for record in iter_records():
            if isinstance(record, records.Message) and record.channel_id in encodings:
                yield Message(record.data, encodings[record.channel_id], message_type)

    return Container(
        [
            Topic(channel.topic, message_types[channel_id], counts.get(channel_id, 0))
            for channel_id, channel in channels.items()
        ],
        iter_messages,
    )


def open_sqlite(
    path_or_data: Path | memoryview, file: BinaryIO, count_bytes: ByteCounter, stack: ExitStack
) -> Container:
    import sqlite3

    head, file_bytes = file.read(100), file.seek(0, io.SEEK_END)
    if file_bytes < int.from_bytes(head[16:18], "big") * int.from_bytes(head[28:32], "big"):
        raise ValueError("it has fewer pages than its header declares")
    if isinstance(path_or_data, Path):
        uri = f"{path_or_data.absolute().as_uri()}?immutable=1&mode=ro"
        database = stack.enter_context(closing(sqlite3.connect(uri, uri=True, check_same_thread=False)))
    else:
        database = stack.enter_context(closing(sqlite3.connect(":memory:", check_same_thread=False)))
        database.deserialize(b"".join([path_or_data[:18], b"\1\1", path_or_data[20:]]))  # disable WAL mode
        progress_calls = count()
        # Abort a query that runs too long, since a corrupt B-tree can contain a cycle.
        database.set_progress_handler(lambda: next(progress_calls) > file_bytes // 100, 1000)
    # Views and generated columns execute SQL from the file. A ROS 2 bag has neither.
    database.setconfig(sqlite3.SQLITE_DBCONFIG_ENABLE_VIEW, False)
    if any(row[-1] for table in ("topics", "messages") for row in database.execute(f"PRAGMA table_xinfo({table})")):
        raise ValueError("its tables have generated or hidden columns")
    counts = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"))
    topic_rows = database.execute("SELECT id, name, type FROM topics")
    topics = {
        topic_id: (str(name), normalize_message_type(str(message_type))) for topic_id, name, message_type in topic_rows
    }

    def iter_messages(topic: str, message_type: str) -> Iterator[Message]:
        for topic_id, name_and_type in topics.items():
            query = "SELECT rowid FROM messages WHERE topic_id = ? ORDER BY timestamp"
            for (row_id,) in (
                list(database.execute(query, (topic_id,))) if name_and_type == (topic, message_type) else ()
            ):
                (data,) = database.execute("SELECT data FROM messages WHERE rowid = ?", (row_id,)).fetchone()
                yield Message(decompress_bounded(data, count_bytes), "cdr", message_type)

    return Container(
        [Topic(name, message_type, counts.get(i, 0)) for i, (name, message_type) in topics.items()], iter_messages
    )
