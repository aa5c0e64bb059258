"""Selects the model that fits a cloud's scene type, for a request that names no model."""

from collections.abc import Mapping

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.models.card import Card

SCENE_DESCRIPTIONS = {
    "street": "a street",
    "airborne": "an airborne survey",
    "indoor": "an indoor scene",
    "object": "a single object",
}
SUITABLE_TASKS = {
    "street": "segment",
    "airborne": "segment",
    "indoor": "instances or segment",
    "object": "classify or parts",
}


def select_model_for_cloud(cloud: Cloud, units: str | None, cards: Mapping[str, Card], default: str) -> str:
    """Return `default`, unless the cloud is of a scene type that only another of the task's `cards` was trained on."""
    from pointserve.models.scene_type import estimate_scene_type

    expected = cards[default].scene_types
    scene_type = estimate_scene_type(cloud, units, expected) if expected else None
    if scene_type is None or scene_type in expected:
        return default
    if name := next((name for name, card in cards.items() if scene_type in card.scene_types and not card.base), None):
        return name
    task = SUITABLE_TASKS.get(scene_type)
    remedy = (
        f"use the task {task}" if task and cards[default].task not in task else "serve a model that was trained on it"
    )
    raise InvalidInput(
        f"the cloud's scene type is {scene_type} ({SCENE_DESCRIPTIONS[scene_type]}), and {default} was trained on "
        f"{' and '.join(expected)} scenes; {remedy}, pass `units` if they are not metres, "
        f"or pass model={default} to run it anyway"
    )
