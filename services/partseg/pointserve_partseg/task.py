"""The `classify` and `parts` tasks. For `parts`, PCT handles a `category` and PartSLIP a `prompt`."""

from collections.abc import Mapping

from pointserve.errors import NotFound
from pointserve.models.card import Card
from pointserve.task import Architecture, Task
from pointserve_partseg.partslip.prompt import NOT_PULLED_MESSAGE
from pointserve_partseg.schemas import ClassifyAnswer, ClassifyOptions, PartsAnswer, PartsOptions

SYNTHETIC_MODULE = "pointserve_partseg.synthetic"
PCT = Architecture.from_package("pointserve_partseg.pct")
PARTSLIP = Architecture.from_package("pointserve_partseg.partslip")
PCT_INDOOR = Architecture(  # for the `segment` task
    pipeline="pointserve_partseg.pct.indoor_pipeline",
    evaluation="pointserve.metrics.iou",
    training=PCT.training,
    cost="pointserve_partseg.pct.indoor_cost",
)
PROMPT_COST = 37_500  # in points; uncached clouds run one at a time, and this admits eight on two cores


def _select_parts_model(options: PartsOptions, cards: Mapping[str, Card], default: str) -> str:
    """Return `default` if its architecture accepts `options`, or else the first untuned model whose does."""
    if default not in cards or (cards[default].base and options.category is None):
        return default
    architecture = "pct" if options.prompt is None else "partslip"
    untuned_names = (name for name, card in cards.items() if not card.base)
    selected = next((name for name in (default, *untuned_names) if cards[name].architecture == architecture), None)
    if selected is None and options.prompt is not None:
        raise NotFound(NOT_PULLED_MESSAGE)
    return selected or default


def _estimate_parts_cost(point_count: int, options: PartsOptions) -> int:
    return point_count // 4 if options.prompt is None else max(point_count // 4, PROMPT_COST)


CLASSIFY = Task(
    name="classify",
    summary="Classify an object",
    options=ClassifyOptions,
    response_schema=ClassifyAnswer,
    architectures={"pct": PCT},
    synthetic_module=SYNTHETIC_MODULE,
    estimate_cost=lambda point_count, _: point_count // 4,
)
PARTS = Task(
    name="parts",
    summary="Label an object's parts, by category or by text prompt",
    options=PartsOptions,
    response_schema=PartsAnswer,
    architectures={"pct": PCT, "partslip": PARTSLIP},
    synthetic_module=SYNTHETIC_MODULE,
    estimate_cost=_estimate_parts_cost,
    uses_slow_queue=lambda options: options.prompt is not None,
    select_default_model=_select_parts_model,
)
