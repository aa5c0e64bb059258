import numpy as np

from pointserve_partseg.partslip.metrics import MetricAccumulator


def test_metrics_count_unlabelled_points_as_negatives():
    metrics, parts = MetricAccumulator(), ["lid", "knob", "door"]
    true_labels, true_ids = np.array([0, 0, -1, -1, 1, 1, 1, 1]), np.array([7, 7, -1, -1, 0, 0, 1, 1])
    metrics.add_labels(parts, np.array([0, 0, 0, 0, 1, 1, 1, 2]), true_labels)
    predictions = [(0, 0.9), (1, 0.8), (1, 0.7)]  # half a lid, half a knob, and a whole one
    metrics.add_instances(parts, np.array([0, 0, 0, 0, 2, 2, 1, -1]), predictions, true_labels, true_ids)
    assert metrics.summarize_scores() == {
        "objects": 1,
        "mean_iou": 62.5,
        "AP50": 12.5,
        "classes": {"knob": {"iou": 75, "objects": 1, "AP50": 25}, "lid": {"iou": 50, "objects": 1, "AP50": 0}},
    }
