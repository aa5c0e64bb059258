"""Summarizes a result, and formats the summary as text."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pointserve.formats.writers import to_response_fields
from pointserve.result import Result
from pointserve_cli.console import escape_unprintable

MAX_LISTED_INSTANCES = 30
_NON_DETAIL_KEYS = ("input", "output", "status", "model", "points", "warnings", "timings_ms")


def summarize_result(result: Result) -> dict[str, Any]:
    """Return the JSON response, with point counts instead of its per-point arrays."""
    response = to_response_fields(result)
    if "labels" not in result.arrays:
        return {name: value for name, value in response.items() if value or name not in ("classes", "model")}
    unlabelled_count, *counts = np.bincount(result.labels + 1, minlength=len(result.classes) + 1).tolist()
    counts_by_class = dict(sorted(zip(result.classes, counts, strict=True), key=lambda pair: -pair[1]))
    return response | {"points": len(result.labels), "points_by_class": counts_by_class, "unlabelled": unlabelled_count}


def format_report(report: dict[str, Any]) -> str:
    return "\n".join(map(escape_unprintable, _iter_report_lines(report)))


def _iter_report_lines(report: dict[str, Any]) -> Iterator[str]:
    heading = [f"{report['points']:,} points"] if "points" in report else []
    heading += [f"as a {report['category']}"] if report.get("category") else []
    heading += [f"by {report['model']}"] if report.get("model") else []
    yield f"{report['input']}: {', '.join(heading)}"
    if "points_by_class" in report:
        yield from _iter_label_lines(report)
    elif "top" in report:
        yield from (f"  {prediction['class']:<20}{prediction['score']:>10.3f}" for prediction in report["top"])
    else:
        yield from _iter_detail_lines({name: value for name, value in report.items() if name not in _NON_DETAIL_KEYS})
    if report["output"]:
        yield f"wrote {report['output']}"
    elif "points_by_class" in report:
        yield "pass -o FILE.ply to write the labels, or -o FILE.png for a preview image"


def _iter_label_lines(report: dict[str, Any]) -> Iterator[str]:
    counts = [*report["points_by_class"].items(), ("(no label)", report["unlabelled"])]
    yield from (f"  {name:<20}{count:>10,}" for name, count in sorted(counts, key=lambda pair: -pair[1]) if count)
    yield from (f"  {part['class']:<20}{'not found':>10}" for part in report.get("parts") or () if not part["found"])
    if (instances := report.get("instances")) is not None:
        yield f"{len(instances):,} instance{'s' * (len(instances) != 1)}"
        for instance in instances[:MAX_LISTED_INSTANCES]:
            size = " × ".join(f"{side:.3g}" for side in instance["box"]["size"])
            columns = f"{instance['id']:<4}{instance['class']:<16}{instance['points']:>10,}"
            yield f"  {columns}  score {instance['score']:.2f}  size {size}"
        if len(instances) > MAX_LISTED_INSTANCES:
            yield "  --json lists them all"


def _iter_detail_lines(details: dict[str, Any], indent: str = "  ") -> Iterator[str]:
    for name, value in details.items():
        label = indent + name.replace("_", " ")
        if isinstance(value, dict):
            nested_lines = list(_iter_detail_lines(value, indent + "  "))
            yield from [label, *nested_lines] if nested_lines else ()
        elif name == "warnings":
            yield from (f"{indent + 'warning':<21} {warning}" for warning in value)
        elif value not in (None, []):
            yield f"{label:<21} {', '.join(map(_format_value, np.ravel(value).tolist()))}"


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.10g}" if isinstance(value, float) else str(value)
