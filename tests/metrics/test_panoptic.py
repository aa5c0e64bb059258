import numpy as np

from pointserve.metrics.panoptic import PanopticQuality

CAR, PERSON, ROAD = range(3)


def score_segments(*segments):
    """Score one scan of (point count, true label, true id, predicted label, predicted id) runs."""
    quality, rows = PanopticQuality(["car", "person", "road"], [CAR, PERSON]), np.array(segments)
    quality.add_scan(*np.repeat(rows[:, 1:], rows[:, 0], axis=0).T)
    return quality.summarize_scores()


def test_scores_match_a_worked_example():
    scores = score_segments(
        (80, CAR, 1, CAR, 7),  # IoU 0.8
        (20, CAR, 1, ROAD, -1),
        (60, CAR, 2, CAR, 8),  # merged with the next at IoU 0.5 each: two false negatives and one false positive
        (60, CAR, 3, CAR, 8),
        (50, PERSON, 1, PERSON, 7),  # both ids repeat those of a car
    )
    assert scores == {
        "panoptic_quality": 66.0,
        "panoptic_classes": {
            "car": {"pq": 32.0, "sq": 80.0, "rq": 40.0, "objects": 3},
            "person": {"pq": 100.0, "sq": 100.0, "rq": 100.0, "objects": 1},
        },
    }


def test_small_unmatched_segments_and_unlabelled_points_are_ignored():
    match = 100, CAR, 1, CAR, 0
    ignored = (49, ROAD, -1, CAR, 1), (49, CAR, 2, ROAD, -1), (500, -1, -1, CAR, 0), (500, CAR, -1, CAR, 2)
    assert score_segments(match, *ignored)["panoptic_quality"] == 100
    assert list(score_segments(match, (49, PERSON, 1, PERSON, 3))["panoptic_classes"]) == ["car"]
    assert score_segments(match, (50, ROAD, -1, CAR, 1))["panoptic_quality"] == 66.7


def test_scan_without_true_objects_has_no_score():
    assert score_segments((100, ROAD, -1, CAR, 0)) == {}
