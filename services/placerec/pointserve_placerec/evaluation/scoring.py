"""Recall, pose error, false acceptances and compression error, measured through the served code."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from pointserve.cloud import Array, Cloud
from pointserve.errors import InvalidInput
from pointserve.geometry.poses import compute_pose_error
from pointserve.models.folder import Model
from pointserve.result import Result
from pointserve.task import LoadedModel
from pointserve_placerec.evaluation.held_out import select_held_out_sequences
from pointserve_placerec.evaluation.split import EvaluationQuery, get_sequence_origin, iter_map_submaps, iter_queries
from pointserve_placerec.mapping.sequences import find_sequences
from pointserve_placerec.maps.in_memory import InMemoryMap
from pointserve_placerec.registration.covariance import CHI_SQUARED_95, compute_pose_offset
from pointserve_placerec.schemas import LocateOptions

RECALL_RADIUS_M = 25.0  # a retrieved submap within this distance of the query is a true positive
ABSENT_DISTANCE_M = 50.0  # a query farther than this from every submap is outside the map
MAX_TRANSLATION_ERROR_M, MAX_ROTATION_ERROR_DEG = 2.0, 5.0  # of a correct pose
DECODED_SUBMAP_COUNT = 12  # on which the compression error is measured
CHAMFER_SAMPLE_COUNT = 20_000  # points in each direction

Outcome = dict[str, float]  # one query's contribution to each metric


def evaluate_model(
    loaded_model: LoadedModel, model: Model, data: Path, split: str | None, options: LocateOptions
) -> dict[str, Any]:
    sequences, sample_counts = select_held_out_sequences(model, data, find_sequences(data, split), split)
    full_map = InMemoryMap(model, loaded_model)
    specs, chamfer_distances = list(iter_map_submaps(sequences)), []
    for i, (sequence, spec) in enumerate(specs):
        xyz = spec.read_points()
        full_map.add_submap(spec.id, get_sequence_origin(sequences, sequence) @ spec.pose, Cloud(xyz))
        if i % -(-len(specs) // DECODED_SUBMAP_COUNT) == 0:
            chamfer_distances.append(compute_chamfer_distance(xyz, full_map.decode_submap(spec.id)))
    submaps = full_map.submaps

    # For each sequence, the map of all the others.
    negative_maps = {
        sequence.name: InMemoryMap(model, loaded_model) for sequence in sequences if not sequence.is_premerged
    }
    for sequence, spec in specs:
        for name in negative_maps.keys() - {sequence.name}:
            negative_maps[name].put_encoded_submap(spec.id, *submaps[spec.id])

    submap_poses = {id: pose for id, (pose, _, _) in submaps.items()}
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    for query in iter_queries(sequences, options):
        negative_map = negative_maps.get(query.sequence_name)
        outcome = _score_query(query, full_map, submap_poses, negative_map, model.card.network["aggregator"])
        outcomes[query.query_type].append(outcome)
        if len(negative_maps) > 1:
            outcomes[f"{query.query_type} of {query.sequence_name}"].append(outcome)
    if not outcomes:
        raise InvalidInput(f"{data} has nothing to query with: it needs a drive of two scans or more, or two runs")
    return {
        "submaps": len(specs),
        **sample_counts,
        "bytes_per_submap": round(np.mean([len(codes) for _, codes, _ in submaps.values()])),
        "map_error_m": round(float(np.mean(chamfer_distances)), 4),
        **{name: summarize_outcomes(outcomes[name]) for name in sorted(outcomes)},
    }


def compute_chamfer_distance(first_xyz: Array, second_xyz: Array) -> float:
    """Estimate the mean distance from a point to the nearest in the other cloud, averaged over both directions."""
    rng = np.random.default_rng(0)
    pairs = (
        (rng.choice(source, CHAMFER_SAMPLE_COUNT), cKDTree(target, 64, False, balanced_tree=False))
        for source, target in ((first_xyz, second_xyz), (second_xyz, first_xyz))
    )
    return float(np.mean([tree.query(points)[0].mean() for points, tree in pairs]))


def _score_query(
    query: EvaluationQuery,
    full_map: InMemoryMap,
    submap_poses: Mapping[str, Array],
    negative_map: InMemoryMap | None,
    has_aggregator: bool,
) -> Outcome:
    """Score one query. Premerged sequences have no `negative_map`, and no true rotations to score a pose against."""
    distances_m = {id: compute_pose_error(pose, query.pose)[0] for id, pose in submap_poses.items()}
    nearest_distance_m = min(distances_m.values())
    options = query.options.model_copy(update={"descriptor": "both" if has_aggregator else "spectrum"})
    try:
        features = full_map.describe_query(query.cloud, options)
    except InvalidInput:  # such as a clip from a stationary vehicle
        return {"queries": 1, "refused": 1}
    outcome: Outcome = {}
    if nearest_distance_m < RECALL_RADIUS_M:
        for name in ("spectrum", "learnt", "both")[: 3 if has_aggregator else 1]:
            ranking_options = options.model_copy(update={"descriptor": name})
            best_id = full_map.index.rank_by_vector(features.arrays, ranking_options, 1)[0]
            outcome[f"{name}_recall_at_1"] = distances_m[best_id] < RECALL_RADIUS_M
    result = full_map.match_query(features, query.options)
    is_positive = [distances_m[match["submap"]] < RECALL_RADIUS_M for match in result.matches]
    if nearest_distance_m < RECALL_RADIUS_M:
        outcome |= {"queries": 1, "recall_at_1": any(is_positive[:1]), "recall_at_5": any(is_positive[:5])}
        if negative_map:
            outcome |= score_pose(result, query.pose)
        else:
            outcome["located"] = result.located and is_positive[0]
            outcome["located_wrongly"] = result.located and not is_positive[0]
    if negative_map and len(negative_map.index):
        outcome |= {"absent_queries": 1, "false_acceptances": negative_map.match_query(features, query.options).located}
    elif nearest_distance_m > ABSENT_DISTANCE_M:
        outcome |= {"absent_queries": 1, "false_acceptances": result.located}
    return outcome


def score_pose(result: Result, true_pose: Array) -> Outcome:
    error_m, error_deg = (
        compute_pose_error(np.array(result.matches[0]["pose"]), true_pose) if result.matches else (np.inf, np.inf)
    )
    is_correct = error_m < MAX_TRANSLATION_ERROR_M and error_deg < MAX_ROTATION_ERROR_DEG
    counts = {
        "within_2_m": is_correct,
        "within_30_cm": is_correct and error_m < 0.3,
        "located": result.located and is_correct,
        "located_wrongly": result.located and not is_correct,
        "located_in_95_ellipsoid": result.located and compute_match_mahalanobis(result, true_pose) <= CHI_SQUARED_95,
    }
    return {**counts, **({"median_m": error_m, "median_degrees": error_deg} if result.matches else {})}


def compute_match_mahalanobis(result: Result, true_pose: Array) -> float:
    """Return the squared Mahalanobis distance of the first match's error."""
    offset = compute_pose_offset(np.array(result.matches[0]["pose"]), true_pose)
    return float(offset @ np.linalg.solve(result.matches[0]["covariance"], offset))


def summarize_outcomes(outcomes: list[Outcome]) -> dict[str, float]:
    """Return the median of each `median_*` metric, and the sum of every other."""
    summary = {}
    for name in dict.fromkeys(name for outcome in sorted(outcomes, key=len, reverse=True) for name in outcome):
        values = [outcome[name] for outcome in outcomes if name in outcome]
        summary[name] = round(float(np.median(values)), 3) if name.startswith("median") else int(sum(values))
    return dict(sorted(summary.items(), key=lambda item: item[0] != "queries"))
