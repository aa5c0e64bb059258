"""The official nuScenes split. The dataset's files do not contain it, so these are its devkit's scene numbers."""

from collections.abc import Collection

# fmt: off
_VALIDATION_RANGES = (
    (3, 3), (12, 18), (35, 36), (38, 39), (92, 110), (221, 221), (268, 278), (329, 332), (344, 346), (519, 524),
    (552, 565), (625, 627), (629, 630), (632, 638), (770, 771), (775, 775), (777, 778), (780, 784), (794, 800),
    (802, 802), (904, 917), (919, 931), (962, 963), (966, 969), (971, 972), (1059, 1073),
)
# fmt: on
VALIDATION_SCENES = {f"scene-{number:04}" for first, last in _VALIDATION_RANGES for number in range(first, last + 1)}
MINI_VALIDATION_SCENES = {"scene-0103", "scene-0916"}
RELEASE_0_3_TRAINING_SPLIT = "all but every sixth scene"  # the split's name in that release's cards


def select_scenes(scenes: Collection[str], split_names: list[str], is_mini: bool) -> set[str]:
    """Return the scenes in `split_names`, of which each is `train`, `val` or a scene's name."""
    validation = (is_mini and MINI_VALIDATION_SCENES & set(scenes)) or VALIDATION_SCENES
    splits = {"val": validation, "train": set(scenes) - validation}
    return {scene for name in split_names for scene in splits.get(name, {name})}


def get_split_names(scenes: Collection[str]) -> dict[str, set[str]]:
    """Map each scene to every name under which a card's `training_splits` can include it."""
    return {
        scene: {scene, "val" if scene in VALIDATION_SCENES else "train"}
        | ({RELEASE_0_3_TRAINING_SPLIT} if index % 6 else set())
        for index, scene in enumerate(sorted(scenes))
    }
