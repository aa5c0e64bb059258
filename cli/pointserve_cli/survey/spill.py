"""The first pass over a file, which distributes its points into one scratch file per zone of the grid."""

import hashlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pointserve.formats.readers.las_stream import LasStream
from pointserve.formats.structured_arrays import INTENSITY_NAMES
from pointserve.formats.writers.las_copy import RecordSummary
from pointserve.geometry.voxel_grid import group_by_key
from pointserve_cli.survey.buckets import Buckets
from pointserve_cli.survey.groups import SurveyFile
from pointserve_cli.survey.tiles import TileLabeller

POINT_INDEX_BITS = 40  # of a point's id; the higher bits are its file's index in the group


@dataclass(frozen=True)
class SpilledFile:
    stream: LasStream
    summary: RecordSummary
    zones: Buckets  # point records
    core_counts: Counter[int]  # by tile key
    batch_starts: list[int]  # the index of the first point of each batch of `stream`
    withheld_count: int
    digest: str  # of the point records; unlike a file's signature, it is the same on every machine


def spill_file(
    file: SurveyFile, file_index: int, labeller: TileLabeller, on_points: Callable[[int], None]
) -> SpilledFile:
    stream, grid = LasStream(file.data), labeller.settings.grid
    summary, digest, core_counts = RecordSummary(stream.header), hashlib.sha256(), Counter[int]()
    zones, batch_starts, start = Buckets(labeller.scratch_directory, labeller.point_dtype), [], 0
    withheld_count = 0
    try:
        for rows in stream.iter_records():
            summary.add_records(rows)
            cloud = stream.build_cloud(rows, {*INTENSITY_NAMES, *labeller.settings.cloud_template.fields})
            withheld_count += int(np.isnan(cloud.xyz[:, 0]).sum())
            records = labeller.pack_points(cloud, file_index << POINT_INDEX_BITS | start)
            digest.update(records.view(np.uint8).data)
            zones.append_records(grid.find_zones(records["xyz"]), records)
            cores = group_by_key(grid.find_cores(records["xyz"]))
            core_counts.update(dict(zip(cores.keys.tolist(), cores.count_points().tolist(), strict=True)))
            batch_starts.append(start)
            start += len(rows)
            on_points(len(rows))
    except BaseException:
        zones.close()
        raise
    return SpilledFile(stream, summary, zones, core_counts, batch_starts, withheld_count, digest.hexdigest())
