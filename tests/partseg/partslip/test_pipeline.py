"""The PartSLIP pipeline, zero-shot."""

from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh

from pointserve.cloud import Cloud
from pointserve.errors import Cancelled, InvalidInput
from pointserve.geometry.transforms import TO_Z_UP
from pointserve.task import RequestContext
from pointserve_partseg.partslip.cache import SceneCache, hash_cloud
from pointserve_partseg.partslip.rendering.renderer import CAMERA_ANGLES_DEG, IMAGE_SIZE_PX
from pointserve_partseg.schemas import PartsAnswer
from tests.partseg.helpers import list_lazy_loads

ARM, WHEEL = 0, 4


def subsample_cloud(cloud, step):
    return Cloud(cloud.xyz[::step], rgb=cloud.rgb[::step])


def test_prompt_finds_chair_parts_and_instances(run_prompt, chair, compute_iou):
    result, true_labels = run_prompt(chair, "Arm,wheel", confidence=True), chair.fields["label"]
    assert (result.classes, result.settings, result.warnings) == (["Arm", "wheel"], {"up": "y"}, [])
    assert (
        compute_iou(result.labels == 0, true_labels == ARM) > 0.5
        and compute_iou(result.labels == 1, true_labels == WHEEL) > 0.6
    )
    assert [part["points"] for part in result.parts] == np.bincount(result.labels + 1)[1:].tolist()
    assert sorted(instance["class"] for instance in result.instances) == ["Arm"] * 2 + ["wheel"] * 5
    assert np.array_equal(result.confidence > 0, result.labels >= 0) and result.confidence.max() <= 1
    for instance in result.instances:
        mask, box = result.instance_ids == instance["id"], instance["box"]
        assert mask.sum() == instance["points"] and set(result.labels[mask]) == {
            result.classes.index(instance["class"])
        }
        half_extent = np.abs((chair.xyz[mask] - box["centre"]) @ np.transpose(box["axes"])).max(axis=0)
        assert np.allclose(2 * half_extent, box["size"], atol=1e-4) and box["axes"][2] == [0, 1, 0]


def test_absent_part_has_no_points(run_prompt, chair):
    result = run_prompt(chair, "wheel,banana")
    assert [part["found"] for part in result.parts] == [True, False] and result.parts[1]["score"] < 0.5
    assert np.array_equal(result.labels, run_prompt(chair, "wheel").labels)
    empty_result = run_prompt(chair, "banana")
    assert (empty_result.labels.max(), empty_result.instance_ids.max(), empty_result.instances) == (-1, -1, [])


def test_unrelated_words_are_rarely_found(run_prompt, chair):
    words = "giraffe,violin,cloud,pizza,elephant,river,sock,tractor,butterfly,volcano,carrot,penguin,moon,cactus,tiger"
    assert sum(part["score"] >= 0.5 for part in run_prompt(chair, words).parts) <= 1


def test_ambiguous_up_axis_warns_unless_declared(run_prompt):
    sphere = np.random.default_rng(0).normal(size=(1500, 3))
    sphere = Cloud(sphere / np.linalg.norm(sphere, axis=1, keepdims=True))
    first = run_prompt(sphere, "lid")
    second = run_prompt(sphere, "lid", **first.settings)
    assert "pass `up`" in first.warnings[0] and second.cached and not second.warnings


def test_warm_up_loads_every_kernel_and_module(pulled_models):
    assert list_lazy_loads("partslip", pulled_models) == "[]"


def test_reordered_prompt_hits_cache_and_gives_same_result(run_prompt, chair):
    first = run_prompt(chair, "arm,back,leg,seat,wheel")
    second = run_prompt(replace(chair, xyz=chair.xyz.copy()), "wheel,seat,leg,back,arm", **first.settings)
    assert second.cached and "detect" not in second.timings_ms
    assert np.array_equal(np.where(second.labels < 0, -1, 4 - second.labels), first.labels)
    assert np.array_equal(second.instance_ids, first.instance_ids)


def test_views_contain_voting_boxes(run_prompt, chair):
    result = run_prompt(chair, "wheel", views=True)
    PartsAnswer(model="", warnings=[], timings_ms={}, labels=[], **result.details)
    assert [(view["elevation"], view["azimuth"]) for view in result.views] == list(CAMERA_ANGLES_DEG)
    assert cv2.imdecode(np.frombuffer(b64decode(result.views[0]["image"]), np.uint8), 1).shape == (
        IMAGE_SIZE_PX,
        IMAGE_SIZE_PX,
        3,
    )
    tops = [box["box"][1] for view in result.views[:8] for box in view["boxes"]]
    assert tops and np.median(tops) > 0.6 * IMAGE_SIZE_PX


def test_special_tokens_and_unicode_are_plain_text(run_prompt, chair):
    names = ["<|endoftext|>", "../<b>'\"", "椅子的扶手和靠背以及五个轮子", "🛞"]
    result = run_prompt(chair, ",".join(names))
    assert result.classes == names and len(result.warnings) == 1 and "was truncated" in result.warnings[0]


def test_labels_are_robust_to_axes_scale_offset_and_invalid_points(run_prompt, chair, compute_iou):
    xyz = np.vstack([chair.xyz @ TO_Z_UP["y"].T * 1000 + [5e5, 4e6, 30], [[np.nan, 0, 0], [9e9, 0, 0]]])
    result = run_prompt(Cloud(xyz, rgb=np.pad(chair.rgb, ((0, 2), (0, 0)))), "wheel")
    assert not result.cached and result.settings == {"up": "z"} and result.labels[-2:].tolist() == [-1, -1]
    assert result.warnings == [
        "2 points are not finite or lie far from the object, and were left out",
        "z was taken as up, but it may be y; pass `up` if you know it",
    ]
    assert compute_iou(result.labels[:-2] == 0, run_prompt(chair, "wheel").labels == 0) > 0.8


def test_sparse_colourless_cloud_is_segmented(run_prompt, chair, compute_iou):
    labels = run_prompt(Cloud(chair.xyz[::10]), "arm,back,leg,seat,wheel").labels
    assert np.mean([compute_iou(labels == part, chair.fields["label"][::10] == part) for part in range(5)]) > 0.32


def test_aggregation_changes_scores_but_gives_similar_labels(run_prompt, chair, compute_iou):
    baseline, result = run_prompt(chair, "wheel"), run_prompt(chair, "wheel", aggregate=True)
    assert (
        not result.cached
        and result.parts != baseline.parts
        and compute_iou(result.labels == 0, baseline.labels == 0) > 0.5
    )


def test_mesh_is_labelled_at_vertices(run_prompt):
    top = trimesh.creation.box([1.4, 0.06, 0.8]).apply_translation([0, 0.76, 0])
    corners = [(x, 0.36, z) for x in (-0.6, 0.6) for z in (-0.3, 0.3)]
    legs = [trimesh.creation.box([0.07, 0.72, 0.07]).apply_translation(corner) for corner in corners]
    table = trimesh.util.concatenate([top, *legs])
    result = run_prompt(Cloud(np.array(table.vertices), faces=np.array(table.faces, np.int32)), "leg,tabletop", up="y")
    heights = table.vertices[:, 1]
    assert (result.labels[heights < 0.1] == 0).mean() >= 0.75 and (result.labels[:8] != 0).all()
    assert all(instance["points"] for instance in result.instances)


@pytest.mark.parametrize("extent", [[1, 0, 0], [1, 0, 1]], ids=["line", "plane"])
def test_line_or_plane_is_segmented(run_prompt, extent):
    result = run_prompt(Cloud(np.random.default_rng(0).random((200, 3)) * extent), "leg", views=True)
    assert result.labels.shape == (200,) and np.isfinite(result.parts[0]["score"])


def test_too_few_points_are_rejected(run_prompt):
    with pytest.raises(InvalidInput, match="the minimum is 64"):
        run_prompt(Cloud(np.ones((500, 3))), "leg")


def test_cancellation_stops_between_views_and_caches_nothing(run_prompt, pipeline, chair, monkeypatch):
    calls, encode_image, cloud = [], pipeline.extractor.detector.encode_image, subsample_cloud(chair, 23)
    monkeypatch.setattr(
        pipeline.extractor.detector, "encode_image", lambda image: calls.append(1) or encode_image(image)
    )
    with pytest.raises(Cancelled):
        run_prompt(cloud, "wheel", RequestContext(lambda: bool(calls)))
    assert len(calls) <= 2
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda prompt: run_prompt(cloud, prompt), ["wheel", "arm", "leg"]))
    assert sorted(result.cached for result in results) == [False, True, True]  # features were extracted once


def test_cache_is_bounded_and_keyed_by_content(pipeline, chair):
    scene = pipeline.extractor.get_features(chair, None, False, RequestContext())[0]
    cache = SceneCache(2 * scene.nbytes)
    for key in "abac":
        cache.get(key) or cache.put(key, scene._replace())
    cache.put("also c", cache.get("c"))
    assert [cache.get(key) is not None for key in "abc"] == [True, False, True]
    perturbed_xyz = chair.xyz.copy()
    perturbed_xyz[777, 1] += 1e-3
    variants = [chair, replace(chair, xyz=perturbed_xyz), replace(chair, rgb=None), replace(chair, rgb=255 - chair.rgb)]
    assert len(set(map(hash_cloud, variants))) == 4
