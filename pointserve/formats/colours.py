"""Conversion of the colour fields that files store to 8-bit RGB."""

from collections.abc import Mapping, Sequence

import numpy as np

from pointserve.cloud import Array

CHANNELS = (
    ("red", "green", "blue"),
    ("r", "g", "b"),
    ("rf", "gf", "bf"),
    ("diffuse_red", "diffuse_green", "diffuse_blue"),
)
SPLAT_CHANNELS = ("f_dc_0", "f_dc_1", "f_dc_2")  # a Gaussian splat's first spherical harmonic


def find_rgb(fields: Mapping[str, Array]) -> Array | None:
    """Return (N, 3) uint8 colours from the first recognised colour fields, or None if there are none."""
    for names in CHANNELS:
        if fields.keys() >= set(names):
            return convert_to_rgb8([fields[name] for name in names])
    for name in ("rgb", "rgba"):
        if name in fields and fields[name].itemsize >= 4:
            return _unpack_rgb(fields[name])
    if fields.keys() >= set(SPLAT_CHANNELS):
        return convert_to_rgb8([(0.5 + 0.2820948 * fields[name]).clip(0, 1) for name in SPLAT_CHANNELS])
    return None


def convert_to_rgb8(channels: Sequence[Array]) -> Array:
    """Convert three `channels` to (N, 3) uint8.

    The scale (±1, 1, 255 or 65,535) is inferred from the values, since files often store 8-bit colour in wider types.
    """
    rgb = np.empty((len(channels[0]), 3), np.uint8)
    if all(channel.dtype.kind == "u" for channel in channels):
        channels = [channel if channel.itemsize == 1 else np.ascontiguousarray(channel) for channel in channels]
        is_16_bit = any(channel.itemsize > 1 and channel.max(initial=0) > 255 for channel in channels)
        for i, channel in enumerate(channels):
            rgb[:, i] = channel >> 8 if is_16_bit else channel
        return rgb
    with np.errstate(over="ignore"):
        values = np.array(channels, np.float32)
    values[~np.isfinite(values)] = 0
    low, high = values.min(initial=0), values.max(initial=0)
    if high > 256:
        gain, bias = 1 / 256, 0.0
    elif high > 1.1 or all(channel.dtype.kind != "f" for channel in channels):
        gain, bias = 1.0, 0.5
    else:
        gain, bias = (127.5, 128.0) if low < -0.1 else (255.0, 0.5)
    for i, channel in enumerate(values):
        rgb[:, i] = (channel.clip(-1, 65536) * gain + bias).clip(0, 255)
    return rgb


def _unpack_rgb(packed: Array) -> Array:
    """Unpack PCL's 0xAARRGGBB, stored in an integer or in the bits of a float."""
    with np.errstate(over="ignore", invalid="ignore"):
        words = packed.astype("<f4" if packed.dtype.kind == "f" else "<u4")
    return convert_to_rgb8(list(words.view(np.uint8).reshape(-1, 4).T[2::-1]))
