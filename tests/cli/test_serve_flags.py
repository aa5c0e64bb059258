from pathlib import Path

import pytest

from pointserve_gateway.settings import Settings


@pytest.fixture
def parse_settings(run_command, monkeypatch):
    """Return a function that runs `serve` without starting a server, and returns its settings."""
    captured_settings = []
    monkeypatch.setattr("pointserve_gateway.server.run_server", captured_settings.append)

    def parse_flags(*flags):
        run_command("serve", *flags)
        return captured_settings.pop()

    return parse_flags


def test_serve_uses_settings_defaults(parse_settings):
    assert parse_settings() == Settings()


def test_serve_converts_flags_to_settings(parse_settings):
    flags = "--port 0 --no-bundled --tasks segment,parts --default segment=a --api-key b --api-key c --models d,e"
    assert parse_settings(*flags.split()) == Settings(
        port=0,
        bundled=False,
        tasks=("segment", "parts"),
        defaults={"segment": "a"},
        api_keys=("b", "c"),
        models=(Path("d,e"),),
    )


def test_serve_flags_override_environment_variables(parse_settings, monkeypatch):
    monkeypatch.setenv("POINTSERVE_READ_KEY", "a,b")
    monkeypatch.setenv("POINTSERVE_MAX_CALLS", "3")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost:4317")
    expected = Settings(read_keys=("a", "b"), max_calls=5, otlp_endpoint="localhost:4317")
    assert parse_settings("--max-calls", 5) == expected


@pytest.mark.parametrize(
    ("flag", "value", "expected_message"),
    [
        ("--default", "segment", "TASK=NAME"),
        ("--port", "65536", "--port"),
        ("--stall-timeout", "nan", "--stall-timeout"),
        ("--engine", "fast", "onnx-tensorrt"),
        ("--tls-cert", "missing.pem", "missing.pem"),
    ],
)
@pytest.mark.usefixtures("parse_settings")
def test_serve_rejects_invalid_values(run_command, flag, value, expected_message):
    assert expected_message in run_command("serve", flag, value, ok=False).stderr
