"""Runs the examples of docs/adding-a-format.md."""

import re
from types import ModuleType

from pointserve import formats
from pointserve.formats import writers
from pointserve_segmentation.task import SEGMENT
from tests.formats import samples
from tests.formats import test_every_format as reader_tests
from tests.formats.results import encode_output, make_result
from tests.support.servers import ROOT

MODULE, ROW, SAMPLE, WRITER, OUTPUT = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/adding-a-format.md").read_text(), re.DOTALL
)


def test_documented_input_format_passes_reader_tests(monkeypatch, tmp_path):
    exec(MODULE, vars(acme := ModuleType("acme")))
    monkeypatch.setattr(formats, "FORMATS", formats.FORMATS + eval(ROW, vars(formats) | {"acme": acme}))
    ((name, encode),) = eval(f"{{{SAMPLE}}}", vars(samples)).items()
    monkeypatch.setitem(samples.SAMPLES, name, encode)
    reader_tests.test_reader_returns_points_with_or_without_filename(name, tmp_path)
    reader_tests.test_reader_checks_point_limit(name)
    reader_tests.test_reader_rejects_truncated_file(name)
    reader_tests.test_corrupt_file_gives_valid_cloud_or_pointserve_error(name)


def test_documented_output_format_writes_labels(monkeypatch):
    exec(WRITER, namespace := dict(vars(writers)))
    ((name, output),) = eval(f"{{{OUTPUT}}}", namespace).items()
    monkeypatch.setitem(writers.OUTPUT_FORMATS, name, output)
    assert name in writers.list_output_formats(SEGMENT)
    assert encode_output(name, None, make_result(range(3))) == b"none\nroad\nbuilding\n"
