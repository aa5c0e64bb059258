"""Reads a LAS, LAZ or COPC file of any size, in batches of consecutive points."""

from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from pointserve.cloud import MAX_BYTES, Array, Cloud
from pointserve.errors import InvalidInput, TooLarge
from pointserve.formats.readers import las, laz
from pointserve.formats.readers.source import ByteRanges, wrap_library_errors

BATCH_BYTES = 16 << 20  # of decoded records


class LasStream:
    def __init__(self, data: ByteRanges) -> None:
        self._data = data
        with wrap_library_errors("LAS"):
            self.header, self._points_range = las.read_header(data)
            self.crs = las.read_declared_crs(self.header)
            self._laszip_record = laz.pop_laszip_record(self.header) if self.header.are_points_compressed else None
            self._dtype = self.header.point_format.dtype()
        self._batch_size = BATCH_BYTES // self._dtype.itemsize

    def iter_records(self) -> Iterator[Array]:
        """Yield the point records in file order. Every call yields the same batches."""
        with wrap_library_errors("LAS"):
            yield from self._iter_decompressed(self._laszip_record) if self._laszip_record else self._iter_stored()

    def build_cloud(self, rows: Array, field_names: Collection[str] | None = None) -> Cloud:
        """Return the cloud of any of the file's records. With `field_names`, it has no other fields and no colour."""
        withheld = las.read_withheld_flags(self.header, rows)
        if self.header.version.minor == 0 or (withheld.all() and self._is_every_point_withheld):
            withheld[:] = False
        with wrap_library_errors("LAS"), np.errstate(all="ignore"):
            return las.build_cloud(self.header, rows, withheld, field_names=field_names)

    def read_waveform_record(self) -> Array | None:
        return las.read_waveform_record(self._data, self.header)

    @cached_property
    def _is_every_point_withheld(self) -> bool:
        return all(las.read_withheld_flags(self.header, rows).all() for rows in self.iter_records())

    def _iter_stored(self) -> Iterator[Array]:
        start, byte_count = self._points_range.start, self.header.point_count * self._dtype.itemsize
        if start + byte_count > self._points_range.stop:
            raise InvalidInput(
                f"the LAS file is truncated: its header declares {byte_count:,} bytes of points and it has "
                f"{max(self._points_range.stop - start, 0):,}"
            )
        step = self._batch_size * self._dtype.itemsize
        for offset in range(start, start + byte_count, step):
            yield np.frombuffer(self._data[offset : min(offset + step, start + byte_count)], self._dtype)

    def _iter_decompressed(self, laszip_record: bytes) -> Iterator[Array]:
        chunks = laz.read_chunk_table(self._data, self.header, laszip_record)
        batch_start, point_count = 0, 0
        for batch_end, chunk in enumerate(chunks, 1):
            if max(chunk.point_count * self._dtype.itemsize, chunk.byte_count) > MAX_BYTES:
                raise TooLarge(
                    f"the LAZ file has a chunk of {chunk.point_count:,} points, which cannot be read in parts; "
                    "save it with the usual chunk size of 50,000"
                )
            point_count += chunk.point_count
            if point_count >= self._batch_size or batch_end == len(chunks):
                batch = chunks[batch_start:batch_end]
                rows = laz.decompress_chunks(self._data, batch, laszip_record, self._dtype.itemsize).view(self._dtype)
                yield from np.array_split(rows, max(1, point_count // self._batch_size)) if point_count else ()
                batch_start, point_count = batch_end, 0
