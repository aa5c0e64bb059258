"""The viewer in Chromium. A failed test leaves a screenshot in its temporary directory."""

import base64
import csv
import io
import json

import numpy as np
import pytest
from PIL import Image

from pointserve.formats import read_file
from pointserve.models.palette import make_distinct_colour
from pointserve.synthetic.room import generate_cloud as generate_room
from pointserve_gateway.viewer.sample import MAX_DISPLAY_POINTS
from pointserve_partseg.synthetic import generate_cloud as generate_chair
from pointserve_placerec.synthetic import generate_cloud as generate_submap
from pointserve_placerec.visual_odometry.synthetic import generate_clip
from tests.gateway.viewer.conftest import encode_npy

MARKUP = "<img src=x onerror=alert(1)>"


class ViewerPage:
    def __init__(self, page):
        self.page = page

    def wait_until_idle(self):
        self.page.wait_for_selector("body[aria-busy=false]", timeout=120_000)

    def upload_files(self, files):
        self.page.set_input_files(
            "#file", [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
        )
        self.wait_until_idle()

    def select_task(self, task):
        self.page.select_option("#task", task)
        self.wait_until_idle()

    def submit_form(self, **fields):
        for name, value in fields.items():
            self.page.fill(f"[name={name}]", value)
        self.page.click("#run")
        self.wait_until_idle()

    def get_text(self, selector):
        return self.page.inner_text(selector) if self.page.is_visible(selector) else ""

    def get_legend(self):
        rows = (row.split("\n") for row in self.page.locator("#legend li").all_inner_texts())
        return {name: int(count.replace(",", "")) for name, count in rows}

    def capture_pixels(self, selector="#scene"):
        box = self.page.locator(selector).bounding_box()
        box["height"] -= 90 * (selector == "#scene")  # excludes the toolbar
        return np.asarray(Image.open(io.BytesIO(self.page.screenshot(clip=box))).convert("RGB")).astype(int)

    def count_pixels(self, colour, selector="#scene"):
        return int((np.abs(self.capture_pixels(selector) - colour).max(axis=2) < 6).sum())


@pytest.fixture
def unauthenticated_viewer(browser, all_tasks_server, tmp_path, request):
    page, page_errors, request_urls = browser.new_page(viewport={"width": 1100, "height": 700}), [], []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("dialog", lambda dialog: page_errors.append(dialog.message) or dialog.dismiss())
    page.on("console", lambda line: ("WebGL:" in line.text or "Policy" in line.text) and page_errors.append(line.text))
    page.on("request", lambda page_request: request_urls.append(page_request.url))
    page.goto(all_tasks_server.url)
    viewer = ViewerPage(page)
    viewer.wait_until_idle()
    failure_count = request.session.testsfailed
    yield viewer
    if request.session.testsfailed > failure_count:
        page.screenshot(path=tmp_path / "page.png")
    page.close()
    assert not page_errors
    assert all(
        url.removeprefix("blob:").startswith(all_tasks_server.url) and all_tasks_server.key not in url
        for url in request_urls
    )


@pytest.fixture
def viewer(unauthenticated_viewer, all_tasks_server):
    unauthenticated_viewer.page.fill("#key", all_tasks_server.key)
    unauthenticated_viewer.page.press("#key", "Enter")
    unauthenticated_viewer.wait_until_idle()
    return unauthenticated_viewer


def test_dropped_file_runs_after_valid_key(unauthenticated_viewer, all_tasks_server, scan):
    assert unauthenticated_viewer.get_text("#error") == "This server needs an API key."
    transfer = unauthenticated_viewer.page.evaluate_handle(
        """(content) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], "scan.bin"));
            return transfer;
        }""",
        base64.b64encode(scan.tobytes()).decode(),
    )
    unauthenticated_viewer.page.dispatch_event("main", "drop", {"dataTransfer": transfer})
    for key, error in (("wrong", "This server needs another API key."), (all_tasks_server.key, "")):
        unauthenticated_viewer.page.fill("#key", key)
        unauthenticated_viewer.page.press("#key", "Enter")
        unauthenticated_viewer.wait_until_idle()
        assert unauthenticated_viewer.get_text("#error") == error
    assert sum(unauthenticated_viewer.get_legend().values()) == len(scan)
    assert (
        unauthenticated_viewer.page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length")
        == 0
    )


def test_legend_counts_and_hides_classes(viewer, all_tasks_server, scan, starter):
    viewer.upload_files({"scan.npy": encode_npy(scan + np.array([500_000, 5_000_000, 0, 0]))})
    labels = np.array(all_tasks_server.post(scan).json()["labels"])
    road = starter.card.classes.index("road")
    assert viewer.get_legend()["road"] == pytest.approx(np.sum(labels == road), rel=0.01)
    assert "re-centred" in viewer.get_text("#warnings") and "network" in viewer.get_text("#timings")
    assert viewer.count_pixels(starter.card.colours[road]) > 100
    viewer.page.get_by_role("checkbox", name="road").uncheck()
    assert viewer.count_pixels(starter.card.colours[road]) == 0
    assert viewer.count_pixels(starter.card.colours[starter.card.classes.index("building")]) > 20


def test_street_objects_are_drawn_as_boxes(viewer, scan):
    viewer.page.get_by_label("Objects").check()
    viewer.upload_files({"scan.bin": scan.tobytes()})
    assert viewer.page.input_value("#task") == "segment" and "car × " in viewer.get_text("#legend")
    with_boxes = viewer.capture_pixels()
    viewer.page.uncheck("#boxes")
    assert (viewer.capture_pixels() != with_boxes).any(axis=2).sum() > 200


def test_camera_orbits_pans_zooms_and_resets(viewer, scan):
    viewer.upload_files({"scan.bin": scan.tobytes()})
    views, mouse = [viewer.capture_pixels()], viewer.page.mouse
    for button in ("left", "right"):
        mouse.move(700, 300)
        mouse.down(button=button)
        mouse.move(800, 330)
        mouse.up(button=button)
        views.append(viewer.capture_pixels())
    viewer.page.dispatch_event("#scene", "wheel", {"deltaY": -400})
    views.append(viewer.capture_pixels())
    assert len({view.tobytes() for view in views}) == 4
    viewer.page.click("#reset")
    assert np.array_equal(viewer.capture_pixels(), views[0])


def test_download_matches_result(viewer, scan, tmp_path):
    viewer.upload_files({"scan.bin": scan.tobytes()})
    for output in ("json", "laz"):
        viewer.page.select_option("#output", output)
        with viewer.page.expect_download() as download:
            viewer.page.click("text=Download")
        download.value.save_as(tmp_path / download.value.suggested_filename)
    labels = json.loads((tmp_path / "scan.segment.json").read_text())["labels"]
    assert read_file(tmp_path / "scan.segment.laz").fields["label"].tolist() == labels


def test_indoor_scene_shows_instances_with_boxes(viewer):
    cloud = generate_room(1.0)
    viewer.upload_files({"room.npy": encode_npy(np.column_stack([cloud.xyz, cloud.rgb]))})
    assert viewer.page.input_value("#task") == "instances" and any("×" in name for name in viewer.get_legend())
    pixel_count_with_boxes = viewer.count_pixels(make_distinct_colour(0))
    viewer.page.uncheck("#boxes")
    assert 0 < viewer.count_pixels(make_distinct_colour(0)) < pixel_count_with_boxes
    swatch_script = "getComputedStyle(document.querySelector('#legend input')).backgroundColor"
    neutral_colour = viewer.page.evaluate(swatch_script)
    viewer.page.select_option("#colour", "class")
    assert viewer.page.evaluate(swatch_script) != neutral_colour


def test_object_shows_parts_and_class_ranking(viewer):
    viewer.upload_files({"chair.npy": encode_npy(generate_chair(1.0).xyz)})
    viewer.submit_form(category="Chair")
    assert "seat" in viewer.get_legend()
    viewer.select_task("classify")
    assert viewer.page.locator("#ranking li").count() == 5 and not viewer.get_legend()


def test_task_selection_resets_when_scene_type_changes(viewer, scan):
    viewer.upload_files({"chair.npy": encode_npy(generate_chair(0.2).xyz)})
    viewer.select_task("classify")
    viewer.upload_files({"another.npy": encode_npy(generate_chair(0.1).xyz)})
    assert viewer.page.input_value("#task") == "classify"
    viewer.page.click("summary")
    viewer.page.select_option("[name=up]", "z")
    viewer.upload_files({"scan.bin": scan.tobytes()})
    assert (viewer.page.input_value("#task"), viewer.get_text("summary")) == ("segment", "Options: up")


def test_locate_draws_scan_and_clip_matches(viewer):
    viewer.select_task("locate")
    viewer.upload_files({"scan.npy": encode_npy(generate_submap(1.0, 2).xyz)})
    assert viewer.get_text("#heading").endswith(": located") and viewer.get_text("#ranking").startswith(
        "1. submap-2 at 500"
    )
    assert (
        viewer.count_pixels((0x56, 0xD3, 0x64), "#map-overview") > 20
        and viewer.count_pixels((0x6A, 0xA9, 0xFF), "#close-up") > 20
    )
    clip = generate_clip(12)
    viewer.upload_files({f"{i}.jpg": clip.images[i] for i in np.random.default_rng(0).permutation(12)})
    assert "intrinsics" in viewer.get_text("#error")
    viewer.submit_form(intrinsics=", ".join(map(str, clip.intrinsics)), camera_height=str(clip.camera_height))
    assert viewer.get_text("#ranking").startswith("1. street at 50010")


def test_page_escapes_markup_in_names_prompts_and_errors(viewer):
    viewer.upload_files({f"{MARKUP}.ply": b"not a cloud"})
    assert MARKUP in viewer.get_text("#name") and MARKUP in viewer.get_text("#error")
    viewer.upload_files({"chair.npy": encode_npy(generate_chair(1.0).xyz)})
    viewer.submit_form(category=MARKUP)
    assert MARKUP in viewer.get_text("#error")
    viewer.submit_form(prompt=MARKUP)
    assert "models pull" in viewer.get_text("#error")
    # A prompt's part names are returned as the result's classes.
    response = {"model": MARKUP, "classes": [MARKUP], "labels": [0] * 10**5, "warnings": [MARKUP], "timings_ms": {}}
    viewer.page.evaluate(
        "async (text) => (await import('./viewer/display.js')).showResult(JSON.parse(text))", json.dumps(response)
    )
    assert MARKUP in viewer.get_legend() and viewer.page.locator("img").count() == 0


def test_large_cloud_is_subsampled_but_fully_counted(viewer):
    points = np.tile(generate_chair(1.0).xyz, (MAX_DISPLAY_POINTS // len(generate_chair(1.0)) + 9, 1))
    viewer.page.set_viewport_size({"width": 720, "height": 400})  # rendering may be in software
    viewer.upload_files({"large.npy": encode_npy(points)})
    assert sum(viewer.get_legend().values()) == len(points)
    assert viewer.get_text("#sample-size") == f"Showing {MAX_DISPLAY_POINTS:,} of {len(points):,} points"
    drawn_while_moving = viewer.page.evaluate(
        """async () => {
            const scene = document.getElementById("scene");
            scene.dispatchEvent(new WheelEvent("wheel", { deltaY: 100 }));
            await new Promise(requestAnimationFrame);
            return Number(scene.dataset.drawn);
        }"""
    )
    assert 0 < drawn_while_moving < MAX_DISPLAY_POINTS / 4
    viewer.page.wait_for_selector(f"#scene[data-drawn='{MAX_DISPLAY_POINTS}']")


def test_page_draws_every_format(viewer, data):
    with (data / "formats/EXPECTED.tsv").open() as table:
        rows = sorted(csv.DictReader(table, delimiter="\t"), key=lambda row: int(row["points"]))
    for row in {row["file"].rpartition(".")[2]: row for row in rows}.values():
        viewer.upload_files({row["file"]: (data / "formats" / row["file"]).read_bytes()})
        viewer.select_task("classify")  # keeps the file's colours
        assert viewer.get_text("#file-info").startswith(f"{int(row['points']):,} points"), row["file"]
        assert np.ptp(viewer.capture_pixels()) > 60, row["file"]


def test_viewer_route_serves_only_static_files(all_tasks_server):
    for name in ("sample.py", "..%2Fcore.py", "nothing.js"):
        assert all_tasks_server.http.get(f"/viewer/{name}").status_code == 404
