import pytest

from pointserve.engines.gpu_paths import VARIABLE, is_gpu_path_enabled
from pointserve.errors import InvalidInput


def test_only_listed_paths_are_enabled(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert not is_gpu_path_enabled("graphs")
    monkeypatch.setenv(VARIABLE, "kernel-maps, graphs")
    assert (is_gpu_path_enabled("graphs"), is_gpu_path_enabled("float16")) == (True, False)


def test_unknown_path_is_rejected(monkeypatch):
    monkeypatch.setenv(VARIABLE, "graph")
    with pytest.raises(InvalidInput, match="the paths are"):
        is_gpu_path_enabled("graphs")
