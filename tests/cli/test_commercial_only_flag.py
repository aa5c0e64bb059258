import pytest

CAUSE = "--commercial-only excludes the non-commercial weights of"


@pytest.mark.parametrize(
    ("arguments", "model_name"),
    [
        (("segment", "--demo"), "2dpass-starter"),
        (("segment", "--demo", "--model", "pct-indoor"), "pct-indoor"),
        (("classify", "--demo"), "pct-classify"),
    ],
)
def test_command_names_the_excluded_model(run_command, arguments, model_name):
    assert f"{CAUSE} {model_name}" in run_command(*arguments, "--commercial-only", ok=False).stderr


def test_models_list_shows_the_terms(run_command, monkeypatch):
    assert "19 classes, non-commercial" in run_command("models", "list").stdout
    monkeypatch.setenv("POINTSERVE_COMMERCIAL_ONLY", "1")
    assert "non-commercial" not in run_command("models", "list").stdout
