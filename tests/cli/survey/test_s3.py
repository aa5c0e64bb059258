import io
import os
import shutil

import pytest
import yaml

from pointserve_cli.batch.s3 import S3Path
from pointserve_cli.batch.storage import RangeReader
from tests.support.servers import ROOT
from tests.support.surveys import S3_BUCKET, read_tree, start_s3_server

URL = f"s3://{S3_BUCKET}"


@pytest.fixture(scope="module")
def s3_variables(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on PATH")
    with start_s3_server(tmp_path_factory.mktemp("s3")) as variables:
        yield variables


@pytest.fixture(autouse=True)
def s3_environment(s3_variables, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in s3_variables.items():
        monkeypatch.setenv(name, value)


def upload_files(prefix, contents):
    for name, content in contents.items():
        S3Path(S3_BUCKET, f"{prefix}/{name}").upload_file(io.BytesIO(content), None)


def download_files(prefix):
    objects = S3Path(S3_BUCKET, prefix).iter_objects()
    return {item.key.removeprefix(f"{prefix}/"): RangeReader(item)[:] for item in objects}


def test_kubernetes_job_equals_local_run(segment_survey, tmp_path, strip_masks, monkeypatch):
    segment_survey("strips", "-o", "expected")
    upload_files("été #1", read_tree(tmp_path / "strips") | {"notes.txt": b"1 2 3"})
    job = next(yaml.safe_load_all((ROOT / "deploy/jobs/survey.yaml").read_text()))["spec"]
    arguments = "\n".join(job["template"]["spec"]["containers"][0]["args"])
    arguments = arguments.replace("s3://BUCKET/tiles", f"{URL}/été #1/").replace(
        "s3://BUCKET/classified", f"{URL}/out #1"
    )
    assert job["completions"] > len(strip_masks)  # so that shards share a file
    for index in range(job["completions"]):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"pod{index}"))
        segment_survey(*arguments.replace("$(JOB_COMPLETION_INDEX)", str(index)).splitlines())
    assert download_files("out #1") == read_tree(tmp_path / "expected")
    assert "skipped 3" in segment_survey(f"{URL}/été #1", "-o", f"{URL}/out #1").stdout


def test_scans_are_read_and_written(run_command, tmp_path, scan):
    scan.tofile(tmp_path / "a b.bin")
    upload_files("scans", {"day/a b.bin": scan.tobytes()})
    run_command("segment", "a b.bin", "-o", "expected.npy")
    run_command("segment", f"{URL}/scans", "-o", f"{URL}/scans/labels", "--format", "npy")
    assert download_files("scans/labels") == {"day/a b.npy": (tmp_path / "expected.npy").read_bytes()}
    again = run_command("segment", f"{URL}/scans", "-o", f"{URL}/scans/labels", "--format", "npy")
    assert "wrote 0 of 1 files; skipped 1" in again.stdout


def test_errors_name_cause(run_command, monkeypatch):
    upload_files("errors", {"a.laz": b"LASF", "a.bag": b"#ROSBAG"})
    for arguments, expected_error in [
        ([f"{URL}/missing.laz"], "no file or directory at s3://"),
        ([f"{URL}/errors/a.laz"], "truncated or damaged"),
        ([f"{URL}/errors/a.laz", "-o", f"{URL}/errors/a.laz"], "never overwritten"),
        ([f"{URL}/errors/a.bag"], "download it first"),
    ]:
        assert expected_error in run_command("segment", *arguments, ok=False).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "AWS_SECRET_ACCESS_KEY" in run_command("segment", f"{URL}/errors/a.laz", ok=False).stderr
