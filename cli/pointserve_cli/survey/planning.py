"""Decides, from the LAS headers, which inputs are labelled in tiles and which inputs are this shard's."""

from typing import NamedTuple

from pointserve_cli.batch import storage
from pointserve_cli.batch.output_paths import FileMapping, OutputPlan, check_inputs_not_overwritten
from pointserve_cli.batch.storage import Location
from pointserve_cli.survey.groups import LAS_SUFFIXES, SurveyFile, group_files, read_headers
from pointserve_cli.survey.shards import Shard, assign_files

DEFAULT_TILE_POINTS = 3_000_000
STREAMED_FORMATS = ("las", "laz")


class SurveyPlan(NamedTuple):
    outputs: OutputPlan  # this shard's files
    groups: list[list[SurveyFile]]  # labelled in tiles; they include other shards' files
    parts: dict[Location, Shard]  # for each of this shard's inputs, its part of the tiles


def plan_survey(plan: OutputPlan, is_format_chosen: bool, tile_points: int | None, shard: Shard) -> SurveyPlan:
    """Unless `is_format_chosen`, a survey's outputs have the formats of its inputs."""
    mappings = {file.source: file for file in plan.files if file.source}
    las_sources = [source for source in mappings if source.suffix.lower() in LAS_SUFFIXES]
    can_stream = not (is_format_chosen and plan.output) or plan.output_format in STREAMED_FORMATS

    def needs_tiles(file: SurveyFile) -> bool:
        is_large = file.point_count > (tile_points or DEFAULT_TILE_POINTS)
        return file.is_oversized or (is_large and can_stream and bool(tile_points or file.is_georeferenced))

    groups = [group for group in group_files(read_headers(las_sources)) if len(group) > 1 or needs_tiles(group[0])]
    if groups and not is_format_chosen:
        for source in las_sources:
            if output := mappings[source].output:
                mappings[source] = FileMapping(source, output.with_suffix(source.suffix.lower()))
        files = list(mappings.values())
        plan = plan._replace(files=files, output=plan.output if plan.is_batch else files[0].output)
        check_inputs_not_overwritten(plan)
    # Adjoining files are consecutive, so that few tiles are on a border between shards.
    tiled_sources = dict.fromkeys(file.location for group in groups for file in group)
    sources = list(tiled_sources | dict.fromkeys(mappings))
    parts = dict.fromkeys(sources, Shard())
    if shard.total > 1:
        is_divisible = [source in tiled_sources for source in sources]
        assigned_parts = assign_files(list(map(storage.get_size, sources)), is_divisible, shard)
        parts = {sources[index]: part for index, part in assigned_parts.items()}
    return SurveyPlan(
        plan._replace(files=[file for source, file in mappings.items() if source in parts]), groups, parts
    )
