"""Ouster's raw lidar packets, from a bag or a packet capture, decoded by ouster-sdk with the sensor's metadata."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput, quote_truncated
from pointserve.formats.readers.source import LimitCheck, check_default_limits, import_extra, wrap_library_errors
from pointserve.formats.structured_arrays import build_cloud_from_fields

CAPTURE_SUFFIXES = (".pcap", ".pcapng")
MAX_METADATA_BYTES = 4 << 20
# Upper bounds on the metadata's dimensions, which the SDK allocates by. Each is over twice that of any sensor.
_MAX_DIMENSIONS = {"pixels_per_column": 512, "columns_per_frame": 8192, "columns_per_packet": 64}
_MAX_PIXEL_BYTES = 128  # the lookup table, the coordinates and the channels


def is_lidar_packet_topic(name: str, message_type: str) -> bool:
    return "ouster" in message_type and message_type.endswith("/PacketMsg") and "lidar" in name.rpartition("/")[2]


def find_metadata_files(recording_path: Path) -> list[Path]:
    """Return `NAME.json` beside the recording, or else ouster-cli's `NAME_0.json`, `NAME_1.json`, one per sensor."""
    if (exact := recording_path.with_suffix(".json")).is_file():
        return [exact]
    numbered = (exact.with_stem(f"{exact.stem}_{index}") for index in range(16))
    return [path for path in numbered if path.is_file()]


def read_metadata_file(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(MAX_METADATA_BYTES).decode("utf-8-sig", "replace")


class OusterDecoder:
    """Decodes the lidar packets of one sensor."""

    def __init__(self, metadata: str) -> None:
        self.sdk = import_extra("ouster.sdk.core", "ouster", "Ouster packets")
        self.sdk.init_logger("off")  # it would write to standard output
        with wrap_library_errors("Ouster metadata"):
            metadata = metadata[:MAX_METADATA_BYTES]
            json.loads(metadata, object_pairs_hook=_check_dimensions)
            self.info = self.sdk.SensorInfo(metadata)
            self.packet_format = self.sdk.PacketFormat(self.info)
        self._lookup_table: Any = None

    def parse_packets(self, payloads: Iterable[Array]) -> Iterator[Any]:
        """Skip the payloads whose size, serial number or initialisation id differs from the metadata's."""
        size = self.packet_format.lidar_packet_size
        for payload in payloads:
            if len(payload) in (size, size + 1):  # old releases of ouster_ros append a byte
                packet = self.sdk.LidarPacket(self.packet_format)
                packet.buf[:], packet.host_timestamp = payload[:size], 1  # 0 would mark a missing packet
                if packet.validate(self.info) == self.sdk.PacketValidationFailure.NONE:
                    yield packet

    def group_frames(self, payloads: Iterable[Array]) -> Iterator["OusterFrame"]:
        """Group packets into frames. Two frames stay open, since UDP may reorder packets at a frame boundary."""
        open_frames: dict[int, OusterFrame] = {}
        for packet in self.parse_packets(payloads):
            if (frame_id := packet.frame_id()) not in open_frames:
                if len(open_frames) == 2:
                    yield open_frames.pop(next(iter(open_frames)))
                open_frames[frame_id] = OusterFrame(self, [])
            open_frames[frame_id].packets.append(packet)
        yield from open_frames.values()

    def project_ranges(self, ranges: Array) -> Array:
        """Convert a staggered range image in millimetres to (H, W, 3) coordinates in metres, in the sensor frame."""
        if self._lookup_table is None:
            self._lookup_table = self.sdk.XYZLut(self.info, use_extrinsics=False)
        return np.where(ranges[..., None] > 0, self._lookup_table(ranges), np.nan).astype(np.float32)


class OusterFrame(NamedTuple):
    decoder: OusterDecoder
    packets: list[Any]

    def read_header(self) -> tuple[float, str]:
        """Return the time of the first column in seconds, or 0 if none has one. Packets name no coordinate frame."""
        read_columns = partial(self.decoder.packet_format.packet_header, self.decoder.sdk.ColHeader.TIMESTAMP)
        times_ns = np.concatenate([read_columns(packet.buf) for packet in self.packets])
        return float(times_ns[times_ns > 0].min()) * 1e-9 if times_ns.any() else 0.0, ""

    def decode_cloud(self, check_limits: LimitCheck = check_default_limits) -> Cloud:
        """Return one point per pixel of the destaggered image, in row-major order. A pixel with no return is NaN."""
        sdk, info = self.decoder.sdk, self.decoder.info
        check_limits(info.h * info.w, info.h * info.w * _MAX_PIXEL_BYTES)
        with wrap_library_errors("Ouster recording"):
            frame, batcher = sdk.LidarFrame(info), sdk.FrameBatcher(info)
            for packet in self.packets:
                if batcher.batch(packet, frame):
                    break
            names = [name for name in frame.fields if frame.field_class(name) == sdk.FieldClass.PIXEL_FIELD]
            images = {name.lower(): frame.field(name) for name in names if frame.field(name).ndim == 2}
            images["ring"], column_indices = np.indices((info.h, info.w), np.uint16)
            images["timestamp"] = frame.timestamp[column_indices]
            xyz = sdk.destagger(info, self.decoder.project_ranges(images["range"])).reshape(-1, 3)
            fields = {name: sdk.destagger(info, image).ravel() for name, image in images.items()}
            received, expected = np.count_nonzero(frame.status & 1), info.format.valid_columns_per_frame()
        warning = f"an Ouster frame is incomplete: packets for {received:,} of its {expected:,} columns were recorded"
        return replace(
            build_cloud_from_fields(xyz, fields),
            warnings=(warning,) if received < expected else (),
            grid_shape=(info.h, info.w),
        )


def iter_capture_payloads(path: Path, decoders: list[OusterDecoder], sensor_index: int) -> Iterator[Array]:
    """Yield the lidar payloads of one sensor. The SDK reassembles IP fragments and assigns UDP streams to sensors."""
    pcap = import_extra("ouster.sdk.pcap", "ouster", "Ouster packets")
    with closing(pcap.PcapPacketSource(str(path), sensor_info=[decoder.info for decoder in decoders])) as source:
        for index, packet in source:
            if index == sensor_index and isinstance(packet, decoders[index].sdk.LidarPacket):
                yield packet.buf


def _check_dimensions(pairs: list[tuple[str, Any]]) -> None:
    for key, value in pairs:
        if key in _MAX_DIMENSIONS and not (isinstance(value, int) and 0 < value <= _MAX_DIMENSIONS[key]):
            raise InvalidInput(
                f"the Ouster metadata gives `{key}` as {quote_truncated(str(value))}; "
                f"it must be 1 to {_MAX_DIMENSIONS[key]}"
            )
