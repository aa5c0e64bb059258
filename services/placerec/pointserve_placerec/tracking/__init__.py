"""Continuous localisation: `locate` on a stream with `temporal=true`. Start at `session.py`."""
