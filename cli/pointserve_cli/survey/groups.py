"""Selects the files that are labelled in tiles, and groups those whose tiles cross file borders."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pointserve.cloud import MAX_BYTES, MAX_POINTS, Array
from pointserve.errors import InvalidInput, NotFound
from pointserve.formats.crs import DeclaredCrs
from pointserve.formats.readers.las_stream import LasStream
from pointserve.geometry.coordinate_frame import DeclaredFrame
from pointserve.geometry.crs import parse_crs
from pointserve_cli.batch.manifest import get_file_signature
from pointserve_cli.batch.s3 import S3Path
from pointserve_cli.batch.storage import Location, RangeReader
from pointserve_cli.console import print_stderr

LAS_SUFFIXES = (".las", ".laz")
MIN_GEOREFERENCED_OFFSET = 10_000  # of x and y, in a file with no CRS
MAX_GAP_M = 10.0  # between the bounds of adjoining files
MAX_OVERLAP_M = 1.0  # of adjoining files' bounds, which a writer may have rounded
HEADER_READ_CONCURRENCY = 16


@dataclass(frozen=True, eq=False)
class SurveyFile:
    location: Location
    data: RangeReader
    signature: object
    point_count: int
    decoded_bytes: int
    bounds: Array  # (2, 3), as the header declares them
    crs: DeclaredCrs

    @property
    def is_oversized(self) -> bool:
        """Whether it exceeds the limits on a cloud in memory."""
        return self.point_count > MAX_POINTS or max(self.decoded_bytes, len(self.data)) > MAX_BYTES

    @cached_property
    def is_georeferenced(self) -> bool:
        has_area = np.isfinite(self.bounds).all() and (self.bounds[1, :2] > self.bounds[0, :2]).all()
        return bool(has_area and (self.crs.units or np.abs(self.bounds[:, :2]).min() > MIN_GEOREFERENCED_OFFSET))

    def project_bounds(self, transform: Array) -> Array:
        """Return the (2, 2) horizontal bounds after the 3×3 `transform`."""
        products = self.bounds[:, None, :] * transform[:2]
        return np.array([products.min(axis=0).sum(axis=1), products.max(axis=0).sum(axis=1)])


def read_headers(locations: list[Location]) -> list[SurveyFile]:
    """Skip empty and unreadable files, whose errors are reported when they are processed."""

    def read_header(location: Location) -> SurveyFile | None:
        try:
            signature, data = get_file_signature(location), RangeReader(location)
            stream = LasStream(data)
        except (InvalidInput, NotFound, OSError):
            return None
        header = stream.header
        decoded_bytes, bounds = header.point_count * header.point_format.size, np.array([header.mins, header.maxs])
        return SurveyFile(location, data, signature, header.point_count, decoded_bytes, bounds, stream.crs)

    if any(isinstance(location, S3Path) for location in locations):
        with ThreadPoolExecutor(HEADER_READ_CONCURRENCY) as executor:
            files = list(executor.map(read_header, locations))
    else:
        files = list(map(read_header, locations))
    return [file for file in files if file and file.point_count]


def group_files(files: list[SurveyFile]) -> list[list[SurveyFile]]:
    """Return the connected sets of adjoining georeferenced files with one CRS, each in row order.

    Files that overlap may be different epochs, whose points must not be mixed. They are separated by directory and, if
    they still overlap, each is a group of its own.
    """
    if len(files) == 1:
        return [files]
    groups, overlapping_files = [[file] for file in files if not file.is_georeferenced], []
    for crs_files in _partition_by_crs([file for file in files if file.is_georeferenced]):
        layout = _Layout(crs_files)
        for component in layout.find_components(crs_files):
            if not layout.find_overlapping(component):
                groups.append(component)
                continue
            files_by_directory = defaultdict(list)
            for file in component:
                files_by_directory[file.location.parent].append(file)
            for directory_files in files_by_directory.values():
                overlapping = layout.find_overlapping(directory_files)
                overlapping_files += [file for file in directory_files if file in overlapping]
                groups += layout.find_components([file for file in directory_files if file not in overlapping])
    if overlapping_files:
        print_stderr(
            f"note: {overlapping_files[0].location} and {len(overlapping_files) - 1:,} more overlap, as epochs or "
            "flight lines do, so each is labelled from its own points only"
        )
    return groups + [[file] for file in overlapping_files]


def _partition_by_crs(files: list[SurveyFile]) -> list[list[SurveyFile]]:
    """Different WKT texts of one CRS are equal."""
    representatives = dict[DeclaredCrs, DeclaredCrs]()
    for crs in dict.fromkeys(file.crs for file in files):
        equivalents = (
            other
            for other in representatives.values()
            if crs.wkt and other.wkt and crs[1:] == other[1:] and parse_crs(crs.wkt) == parse_crs(other.wkt)
        )
        representatives[crs] = next(equivalents, crs)
    partitions = defaultdict(list)
    for file in files:
        partitions[representatives[file.crs]].append(file)
    return list(partitions.values())


class _Layout:
    """The horizontal bounds, in metres, of files with one CRS."""

    def __init__(self, files: list[SurveyFile]) -> None:
        crs, centre = files[0].crs, files[0].bounds.mean(axis=0)
        wkt = crs.wkt or ("EPSG:4326" if crs.units == "degrees" else None)
        try:
            transform = DeclaredFrame(crs.units, "z", crs.height_units, wkt).compute_transform(centre)
        except InvalidInput:  # the coordinates contradict the CRS, which labelling reports
            transform = np.eye(3)
        self._bounds = {file: file.project_bounds(transform) for file in files}

    def find_overlapping(self, files: list[SurveyFile]) -> set[SurveyFile]:
        return {files[index] for pair in self._iter_pairs(files, MAX_OVERLAP_M) for index in pair}

    def find_components(self, files: list[SurveyFile]) -> list[list[SurveyFile]]:
        from scipy.cluster.hierarchy import DisjointSet

        sets = DisjointSet(range(len(files)))
        for first, second in self._iter_pairs(files, -MAX_GAP_M):
            sets.merge(first, second)
        return [self._sort_by_row([files[index] for index in sorted(indices)]) for indices in sets.subsets()]

    def _sort_by_row(self, files: list[SurveyFile]) -> list[SurveyFile]:
        bounds = np.array([self._bounds[file] for file in files])
        centres, row_height = bounds.mean(axis=1), max(np.median(bounds[:, 1, 1] - bounds[:, 0, 1]), 1)
        rows = np.round((centres[:, 1] - centres[:, 1].min()) / row_height)
        return [files[index] for index in np.lexsort((centres[:, 0], rows))]

    def _iter_pairs(self, files: list[SurveyFile], min_overlap_m: float) -> Iterator[tuple[int, int]]:
        """Yield the indices of the files whose bounds overlap by more than `min_overlap_m` along both axes."""
        bounds = np.array([self._bounds[file] for file in files]).reshape(-1, 2, 2)
        order = np.argsort(bounds[:, 0, 0])
        low, high = bounds[order, 0], bounds[order, 1]
        for first, stop in enumerate(np.searchsorted(low[:, 0], high[:, 0] - min_overlap_m)):
            candidates = slice(first + 1, stop)
            overlaps = np.minimum(high[first], high[candidates]) - np.maximum(low[first], low[candidates])
            for second in order[candidates][(overlaps > min_overlap_m).all(axis=1)].tolist():
                yield int(order[first]), second
