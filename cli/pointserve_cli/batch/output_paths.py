"""Assigns an output path to each input, and validates the paths before any inference runs."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from pointserve.errors import InvalidInput, NotFound, quote_truncated
from pointserve.formats import GENERIC_TEXT_SUFFIXES, SUFFIXES, partition_cloud_files
from pointserve.formats.readers import bags
from pointserve.formats.readers.bags.ouster import find_metadata_files
from pointserve.formats.writers import OUTPUT_FORMATS, check_output_format
from pointserve_cli.batch.s3 import S3Path
from pointserve_cli.batch.storage import Location, list_bag_files
from pointserve_cli.console import print_stderr


class FileMapping(NamedTuple):
    source: Location | None  # None for the task's generated cloud
    output: Location | None
    is_multi_frame: bool = False  # `source` is a bag, and `output` a directory with one file per cloud


class OutputPlan(NamedTuple):
    files: list[FileMapping]
    output: Location | None
    output_format: str
    is_batch: bool


def get_output_format(output: Location) -> str:
    return output.suffix.lower()[1:]


def plan_outputs(
    task_name: str,
    supported_formats: list[str],
    sources: list[Location],
    output: Location | None,
    requested_format: str | None,
    used_filenames: Sequence[str] = (),
) -> OutputPlan:
    """`used_filenames` are text files that the caller reads, and so are not reported as ignored."""
    for source in sources:
        if not source.exists():
            raise NotFound(f"no file or directory at {source}")
    has_labels = "ply" in supported_formats
    output_format = (requested_format or ("ply" if has_labels else "json")).lower().removeprefix(".")
    check_output_format(output_format, supported_formats, task_name)
    suffix = get_output_format(output) if output and not output.is_dir() else ""
    is_output_file = bool(output and (suffix in OUTPUT_FORMATS or output.is_file()))

    if len(sources) > 1 or any(map(_is_plain_directory, sources)):
        if is_output_file or (has_labels and not output):
            raise InvalidInput("each cloud gets its own file, so -o must name another directory; see also --format")
        plan = OutputPlan(
            _map_batch_outputs(sources, output, output_format, used_filenames), output, output_format, True
        )
    elif sources and list_bag_files(sources[0]) and output and not is_output_file:
        plan = OutputPlan([FileMapping(sources[0], output, True)], output, output_format, True)
    else:
        if output and (suffix or is_output_file):
            if suffix not in OUTPUT_FORMATS:
                raise InvalidInput(
                    f"cannot write {quote_truncated(output.name)}; the outputs are: {', '.join(supported_formats)}"
                )
            if requested_format and output_format != suffix:
                print_stderr(f"note: the suffix of {output.name} selects its format; --format applies to a directory")
            check_output_format(output_format := suffix, supported_formats, task_name)
        elif output:
            output /= f"{sources[0].stem if sources else 'demo'}.{output_format}"
        plan = OutputPlan([FileMapping(sources[0] if sources else None, output)], output, output_format, False)
    check_inputs_not_overwritten(plan)
    return plan


def _is_plain_directory(path: Location) -> bool:
    """Return False for a ROS 2 bag, which is a directory but a single input."""
    return path.is_dir() and not list_bag_files(path)


def _map_batch_outputs(
    sources: list[Location], output: Location | None, output_format: str, used_filenames: Sequence[str]
) -> list[FileMapping]:
    """Mirror the layout of `sources`, relative to their common parent directory, under `output`."""
    directories = [source if _is_plain_directory(source) else source.parent for source in sources]
    if len({type(source) for source in sources}) > 1:
        raise InvalidInput("the inputs must be all local paths or all s3:// URLs")
    root = os.path.commonpath(list(map(_to_absolute_path, directories)))
    input_paths = [
        path
        for source in sources
        for path in (_list_inputs(source, output, used_filenames) if _is_plain_directory(source) else [source])
    ]
    mappings, used_names, suffix_ranks = {}, set(), {suffix: rank for rank, suffix in enumerate(SUFFIXES)}
    # Of inputs that differ only in their suffix, the first in the format table gets the name without it.
    for path in sorted(input_paths, key=lambda path: suffix_ranks.get(path.suffix.lower(), len(suffix_ranks))):
        if path not in mappings:
            is_bag, name = bool(list_bag_files(path)), _to_absolute_path(path).relative_to(root)
            name = name if path.is_dir() else name.with_suffix("")
            while str(name).casefold() in used_names:
                name = name.with_name(name.name + (path.suffix or "_"))
            used_names.add(str(name).casefold())
            output_path = output and output / (name if is_bag else f"{name}.{output_format}")
            mappings[path] = FileMapping(path, output_path, is_bag and bool(output))
    return [mappings[path] for path in sorted(mappings, key=_to_absolute_path)]


def _to_absolute_path(location: Location) -> PurePath:
    if isinstance(location, S3Path):
        return PurePosixPath("/", location.bucket, location.key)
    return PurePath(os.path.abspath(location))  # noqa: PTH100


def _list_inputs(directory: Location, output: Location | None, used_filenames: Sequence[str]) -> Sequence[Location]:
    """Return the clouds and bags under `directory`, except those under `output`."""
    if isinstance(directory, S3Path):
        return _list_objects(directory, output if isinstance(output, S3Path) else None)
    return _list_local_files(directory, output if isinstance(output, Path) else None, used_filenames)


def _list_objects(prefix: S3Path, output: S3Path | None) -> list[S3Path]:
    """Text that may be a sidecar counts as a cloud only if there is no other format, since it is not read here."""
    if output == prefix:
        raise InvalidInput(f"{prefix} is an input, so -o must name another prefix")
    root, output_root = _to_absolute_path(prefix), output and _to_absolute_path(output)
    is_output_nested = output_root and output_root.is_relative_to(root)
    objects = [
        item
        for item in prefix.iter_objects()
        if item.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in _to_absolute_path(item).relative_to(root).parts)
        and not (output_root and is_output_nested and _to_absolute_path(item).is_relative_to(output_root))
    ]
    if not objects:
        raise InvalidInput(f"no point clouds in {prefix}")
    clouds = [item for item in objects if item.suffix.lower() not in GENERIC_TEXT_SUFFIXES] or objects
    if len(clouds) < len(objects):
        print_stderr(f"note: ignored {len(objects) - len(clouds):,} text files among the other clouds in {prefix}")
    return clouds


def _list_local_files(directory: Path, output: Path | None, used_filenames: Sequence[str]) -> list[Path]:
    if output and output.resolve() == directory.resolve():
        raise InvalidInput(f"{directory} is an input, so -o must name another directory")
    paths, ignored_paths = partition_cloud_files(directory)
    if ignored_paths := [path for path in ignored_paths if path.name not in used_filenames]:
        remainder = f" and {len(ignored_paths) - 1:,} more" if len(ignored_paths) > 1 else ""
        first_name = quote_truncated(ignored_paths[0].relative_to(directory))
        print_stderr(f"note: ignored {first_name}{remainder}: text that does not appear to be a point cloud")
    if output and (resolved_output := output.resolve()).is_relative_to(directory.resolve()):
        paths = [path for path in paths if not path.resolve().is_relative_to(resolved_output)]
    if not paths:
        raise InvalidInput(f"no point clouds in {directory}")
    return [
        path.parent if bags.list_bag_files(path) and path in bags.list_bag_files(path.parent) else path
        for path in paths
    ]


def check_inputs_not_overwritten(plan: OutputPlan) -> None:
    """Compare inodes, since links and case-insensitive file systems give one file several paths."""

    def get_inode(path: Path) -> tuple[int, int]:
        return (stat := path.stat()).st_dev, stat.st_ino

    sources = [file.source for file in plan.files if isinstance(file.source, Path)]
    input_objects = {file.source for file in plan.files if isinstance(file.source, S3Path)}
    # A bag may consist of several files, and have sensor metadata beside it.
    bag_paths = [source for source in sources if bags.list_bag_files(source)]
    sources += [path for bag in bag_paths for path in (*bags.list_bag_files(bag), *find_metadata_files(bag.absolute()))]
    input_inodes = set(map(get_inode, sources))
    for _, output, is_multi_frame in plan.files:
        if output in input_objects:
            raise InvalidInput(f"{output} is an input, and is never overwritten; choose another -o")
        if not isinstance(output, Path):
            continue
        for path in output.glob(f"[0-9]*.{plan.output_format}") if is_multi_frame else [output]:
            if path.exists() and get_inode(path) in input_inodes:
                raise InvalidInput(f"{path} is an input, and is never overwritten; choose another -o")
