"""Preprocessing that the indoor models share: estimating a scan's units, up axis, floor and ceiling."""
