"""`--commercial-only`: selects among the models whose terms allow commercial use."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pointserve.cloud import Cloud
from pointserve.errors import InvalidInput
from pointserve.models.card import Card
from pointserve.models.repository import create_exclusion_error
from pointserve.task import Task


def select_permitted_model(
    task: Task, cloud: Cloud, options: Any, cards: Mapping[str, Card], default: str, excluded_cards: Mapping[str, Card]
) -> str:
    """Call `task.select_model`, but raise if the cloud suits one of `excluded_cards` and none of `cards`."""
    if excluded_cards and all(card.scene_types for card in cards.values()):
        with suppress(InvalidInput):  # no model suits the cloud, which the call below reports
            name = task.select_model(cloud, options, {**cards, **excluded_cards}, next(iter(excluded_cards)))
            scene_types = set(excluded_cards[name].scene_types if name in excluded_cards else ())
            if scene_types and all(scene_types.isdisjoint(card.scene_types) for card in cards.values()):
                raise create_exclusion_error(task.name, [name])
    return task.select_model(cloud, options, cards, default)
