"""The declaration of the `segment` task. Importing it loads no numba kernels."""

from typing import Any

from pointserve.cloud import CONTEXT_FIELD, POINT_TIME_FIELDS, Cloud
from pointserve.models.card import SceneType
from pointserve.schemas import InspectOptions
from pointserve.task import Architecture, Task
from pointserve_segmentation.aerial.config import RETURN_FIELDS
from pointserve_segmentation.schemas import SegmentAnswer, SegmentOptions
from pointserve_segmentation.sessions import SegmentService, create_session, estimate_session_cost


def inspect_cloud(cloud: Cloud, options: InspectOptions, _scene_type: SceneType | None) -> dict[str, Any]:
    """Return the settings and warnings that the bundled model's preprocessing gives for `cloud`."""
    from pointserve_segmentation.preprocessing.preprocessor import ScanPreprocessor

    segment_options = SegmentOptions.model_validate({"units": options.units, "up": options.up})
    preprocessed = ScanPreprocessor.create_default().preprocess(cloud, segment_options)
    return {"frame": "sensor", "up": preprocessed.sensor.up, **preprocessed.settings, "warnings": preprocessed.warnings}


TWODPASS = Architecture(
    pipeline="pointserve_segmentation.twodpass.serving",
    evaluation="pointserve_segmentation.evaluation",
    training="pointserve_segmentation.twodpass.training",
    cost="pointserve_segmentation.cost",
)

SEGMENT = Task(
    name="segment",
    summary="Label every point of a LiDAR scan, an airborne survey or a room",
    options=SegmentOptions,
    response_schema=SegmentAnswer,
    architectures={"2dpass": TWODPASS},
    synthetic_module="pointserve_segmentation.synthetic",
    input_fields=(*RETURN_FIELDS, CONTEXT_FIELD, *POINT_TIME_FIELDS),
    create_service=lambda _config: SegmentService(),
    create_session=create_session,
    inspect_cloud=inspect_cloud,
    estimate_cost=lambda point_count, options: (
        point_count * options.votes + estimate_session_cost(point_count, options)
    ),
)
