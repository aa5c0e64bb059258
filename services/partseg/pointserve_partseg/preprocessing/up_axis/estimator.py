"""Selection of an object's up axis, from the shared network's log odds, priors and a PCT model's own penalty."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointserve.cloud import Array
from pointserve.engines import EngineConfig
from pointserve.engines.onnx.dense import DenseEngine
from pointserve.task import RequestContext
from pointserve_partseg.preprocessing.normalization import NormalizedShape
from pointserve_partseg.preprocessing.sampling import downsample_shape
from pointserve_partseg.preprocessing.up_axis.inputs import DIRECTIONS, VOXEL_SIZE, build_inputs

ONNX_PATH = Path(__file__).with_name("model.onnx")
INVERSE_TEMPERATURE = 0.5  # on unseen shapes, the network's logits are overconfident by a factor of two
# The remaining constants are log odds.
AXIS_PRIOR_PENALTY = np.array([0 if axis in ("y", "z") else 3.0 for axis in DIRECTIONS])  # most files are y-up or z-up
DEFAULT_AXIS_BONUS = 1.5  # for the up axis of the model's training data
MAX_LOG_ODDS = 5.5  # the network can be confidently wrong about an unfamiliar object
AMBIGUITY_MARGIN = 1.5  # an axis within this margin of the selected one causes a warning


class UpAxisEstimate(NamedTuple):
    up: str
    alternatives: tuple[str, ...] = ()  # other plausible axes, most likely first

    @property
    def warnings(self) -> list[str]:
        others = " or ".join(self.alternatives)
        return [f"{self.up} was taken as up, but it may be {others}; pass `up` if you know it"] if others else []


AxisPenalty = Callable[[str], float]  # a model's log odds against an axis; never negative


def estimate_up_axis(
    shape: NormalizedShape,
    declared_up: str | None,
    default_up: str,
    context: RequestContext,
    compute_penalty: AxisPenalty = lambda _: 0,
) -> UpAxisEstimate:
    """Return `declared_up` if it is set, or else the best of six directions."""
    if declared_up:
        return UpAxisEstimate(declared_up)
    with context.time_stage("prepare"):
        log_odds = _predict_log_odds(shape.surface_xyz)
    return _select_up_axis(log_odds, default_up, compute_penalty)


def estimate_up_axis_by_penalty(
    declared_up: str | None, default_up: str, compute_penalty: AxisPenalty
) -> UpAxisEstimate:
    """Choose between y and z without the shared network, for a model that must not inherit its licence."""
    if declared_up:
        return UpAxisEstimate(declared_up)
    return _select_up_axis({"y": -AMBIGUITY_MARGIN, "z": -AMBIGUITY_MARGIN, default_up: 0}, default_up, compute_penalty)


def _select_up_axis(log_odds: dict[str, float], default_up: str, compute_penalty: AxisPenalty) -> UpAxisEstimate:
    """Apply penalties lazily, to the leading axis and its alternatives only, since one costs a network call."""
    unpenalized = set(log_odds)
    while True:
        up = max(log_odds, key=lambda axis: log_odds[axis] + DEFAULT_AXIS_BONUS * (axis == default_up))
        close_axes = (axis for axis in log_odds if axis != up and log_odds[axis] > log_odds[up] - AMBIGUITY_MARGIN)
        alternatives = sorted(close_axes, key=lambda axis: -log_odds[axis])
        pending = [axis for axis in (up, *alternatives) if axis in unpenalized]
        if not pending:
            return UpAxisEstimate(up, tuple(alternatives))
        unpenalized.remove(pending[0])
        log_odds[pending[0]] -= compute_penalty(pending[0])


def _predict_log_odds(xyz: Array) -> dict[str, float]:
    inputs = build_inputs(downsample_shape(xyz, np.eye(3, 4), VOXEL_SIZE).xyz)
    logits = _load_engine()({name: values[None] for name, values in inputs.items()})["logits"][0]
    log_odds = (INVERSE_TEMPERATURE * (logits - logits.max())).clip(-MAX_LOG_ODDS) - AXIS_PRIOR_PENALTY
    return dict(zip(DIRECTIONS, log_odds, strict=True))


@cache
def _load_engine() -> DenseEngine:
    return DenseEngine(ONNX_PATH, EngineConfig())
