"""Assigns the tests to xdist's workers, under `--dist loadgroup --no-loadscope-reorder`."""

import pytest

# Each group runs in one worker, so that its session fixtures start once. The groups start in this order, longest
# first. Every other file follows as its own group; those are short, so that the workers finish together.
PATH_PREFIXES_BY_GROUP = {
    "partslip": ("tests/partseg/partslip/",),
    "maps": (
        "tests/placerec/maps/",
        "tests/placerec/store/",
        "tests/cli/test_map_commands.py",
        "tests/compatibility/test_maps.py",
        "tests/gateway/test_partial_model_set.py",
    ),
    "viewer": ("tests/gateway/viewer/",),
    "docs": ("tests/docs/",),
    "twodpass": ("tests/segmentation/twodpass/",),
    "mapping": ("tests/placerec/mapping/",),
    "deploy": ("tests/deploy/",),
    "triton": ("tests/gateway/test_triton.py",),
    "pct": ("tests/partseg/pct/",),
    "engines": ("tests/engines/", "tests/nn/"),
    "limits": ("tests/gateway/limits/",),
    "examples": ("tests/examples/",),
    "properties": ("tests/properties/",),
}


def get_group_name(item):
    path = item.nodeid.partition("::")[0]
    return next((name for name, prefixes in PATH_PREFIXES_BY_GROUP.items() if path.startswith(prefixes)), path)


def assign_groups(items):
    """Mark each of `items` with its group, and sort them in place by the groups' order."""
    ranks = {name: rank for rank, name in enumerate(PATH_PREFIXES_BY_GROUP)}
    items.sort(key=lambda item: ranks.get(get_group_name(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(get_group_name(item)))
