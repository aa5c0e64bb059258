"""The docs' links, and the Python examples that take variables. test_examples.py runs the other examples."""

import re

import numpy as np
import pytest

from pointserve_segmentation.pipeline import is_inside
from pointserve_segmentation.synthetic import generate_street_scan
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_example(page, address="", **variables):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    exec(code.replace("localhost:50051", address), variables)
    return variables


def test_client_example_matches_pipeline(server, segment, scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan.tofile("scan.bin")
    result = run_example("docs/api.md", server.address, points=scan, scans=[scan])["result"]
    assert np.array_equal(result.labels, segment(scan).labels)


def test_onnx_example_matches_pipeline(starter, segment, monkeypatch):
    monkeypatch.chdir(ROOT)
    scan, layout = generate_street_scan(), starter.plan().layout  # dense enough to need no ground interpolation
    points = scan[is_inside(scan, np.float32([layout.low, layout.high]))]
    assert np.mean(run_example("docs/models.md", points=points)["labels"] == segment(points).labels) > 0.999


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
