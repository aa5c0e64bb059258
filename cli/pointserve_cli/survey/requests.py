"""Runs a predictor on part of a survey, with the same input in process and on a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pointserve.cloud import Cloud
from pointserve.formats.colours import CHANNELS
from pointserve.formats.metadata import format_comments, get_cloud_metadata
from pointserve.formats.writers.ply import encode_ply
from pointserve.result import Result
from pointserve.runtime.atomic_write import write_atomically
from pointserve.task import RequestContext
from pointserve_cli.batch.predictors import Predictor


def predict_cloud(
    predictor: Predictor, cloud: Cloud, is_remote: bool, scratch_directory: Path, context: RequestContext
) -> Result:
    if not is_remote:
        return predictor.predict(None, lambda: cloud, context)
    with _write_upload(cloud, scratch_directory) as path:
        return predictor.predict(path, lambda: cloud, context)


@contextmanager
def _write_upload(cloud: Cloud, scratch_directory: Path) -> Iterator[Path]:
    """Write `cloud` as PLY, which unlike an array keeps the CRS, and unlike LAS keeps exact coordinates."""
    columns = dict(zip("xyz", cloud.xyz.T, strict=True))
    columns |= {name: values for name, values in cloud.fields.items() if name.isidentifier() and values.itemsize < 8}
    columns |= {} if cloud.intensity is None else {"intensity": cloud.intensity}
    columns |= {} if cloud.rgb is None else dict(zip(CHANNELS[0], cloud.rgb.T, strict=True))
    with TemporaryDirectory(dir=scratch_directory) as directory:
        path = Path(directory, "tile.ply")
        write_atomically(path, encode_ply(columns, format_comments(get_cloud_metadata(cloud))))
        yield path
