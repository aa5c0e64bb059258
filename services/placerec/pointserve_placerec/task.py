"""The locate task."""

from pointserve.cloud import POINT_TIME_FIELDS
from pointserve.models.card import Card
from pointserve.task import Architecture, Service, ServiceConfig, Session, Task
from pointserve_placerec.methods import METHODS
from pointserve_placerec.schemas import LocateAnswer, LocateRequestOptions

DESCRIPTOR_VERSION = 1  # increment it whenever the same weights would give another descriptor
CLIP_COST_POINTS = 120_000  # visual odometry takes about the same CPU time whatever the images' encoded size

_VOLOC = Architecture(
    pipeline="pointserve_placerec.pipeline",
    evaluation="pointserve_placerec.evaluation.scoring",
    training="pointserve_placerec.training",
)


def _create_map_service(config: ServiceConfig) -> Service:
    from pointserve_placerec.maps.service import MapService
    from pointserve_placerec.store import open_store

    return MapService(open_store(config.redis_url, config.data_directory))


def _create_session(options: LocateRequestOptions) -> Session | None:
    if not options.temporal:
        return None
    from pointserve_placerec.tracking.session import LocateSession

    return LocateSession(options)


LOCATE = Task(
    name="locate",
    summary="Find a scan or a camera clip in a map",
    options=LocateRequestOptions,
    response_schema=LocateAnswer,
    architectures={"voloc": _VOLOC, "depoco": _VOLOC},
    synthetic_module="pointserve_placerec.synthetic",
    path="/v1/maps/{map}/locate",
    methods=METHODS,
    input_fields=POINT_TIME_FIELDS,
    accepts_images=True,
    create_service=_create_map_service,
    create_session=_create_session,
    estimate_cost=lambda point_count, options: CLIP_COST_POINTS if options.intrinsics else point_count,
)


def get_descriptor_digest(card: Card) -> str:
    """Return the key of the model's descriptors. Descriptors are comparable only if their digests are equal."""
    return f"{card.weights_sha256[:24]}v{DESCRIPTOR_VERSION}"
