"""Presence scores. The detector returns boxes for any word, so a name's logits are compared with a baseline."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from pointserve.cloud import Array
from pointserve_partseg.partslip.detector.owlvit import Detector
from pointserve_partseg.partslip.linalg import compute_dot_products

# Any one object has few of these parts, so their median logit is its chance level.
COMMON_PARTS = (
    "arm,back,base,blade,body,button,cap,cord,door,drawer,frame,handle,head,key,knob,leg,lens,lid,screen,seat,shade,"
    "shelf,spout,switch,wheel"
)
NON_PART_WORDS = (
    "person,dog,cat,bird,fish,horse,tree,flower,grass,rock,sky,water,road,house,car,boat,train,fruit,bread,cake,shirt,"
    "shoe,hat,book,toy,ball,coin,tool,candle,flag,drum,insect,idea,music,word,morning"
)
PRESENCE_MARGIN = -0.1  # a name scores 0.5 if its logit exceeds the baseline by this
PRESENCE_SLOPE = 2.0
MIN_PART_SIMILARITY = 0.02  # a query's projection on `part_direction`, below which it is penalized
NON_PART_PENALTY = 15.0  # in logits per unit of that shortfall


class PresenceCalibration(NamedTuple):
    baseline_queries: Array  # of `COMMON_PARTS`
    part_direction: Array  # from the mean query of `NON_PART_WORDS` to that of `COMMON_PARTS`

    @classmethod
    def from_detector(cls, detector: Detector) -> "PresenceCalibration":
        part_queries, non_part_queries = (
            detector.encode_text(names.split(",")) for names in (COMMON_PARTS, NON_PART_WORDS)
        )
        return cls(part_queries, part_queries.mean(axis=0) - non_part_queries.mean(axis=0))

    def compute_scores(self, queries: Array, logits: list[Array], baseline_logits: list[Array]) -> Array:
        """Return each query's presence score, from 0 to 1. Both lists hold one (boxes, names) array per view."""
        margins = _pool_top_logits(logits) - np.median(_pool_top_logits(baseline_logits))
        penalties = NON_PART_PENALTY * (MIN_PART_SIMILARITY - compute_dot_products(queries, self.part_direction)).clip(
            0
        )
        scores: Array = expit(PRESENCE_SLOPE * (margins - PRESENCE_MARGIN - penalties))
        return scores


def _pool_top_logits(logits: list[Array]) -> Array:
    """Return each name's highest box logit, averaged over its three best views."""
    pooled: Array = np.sort([view_logits.max(axis=0, initial=-99) for view_logits in logits], axis=0)[-3:].mean(axis=0)
    return pooled
