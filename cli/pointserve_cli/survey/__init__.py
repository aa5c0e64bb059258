"""Segments LAS and LAZ surveys of any size in bounded memory. docs/surveys.md describes the passes."""
