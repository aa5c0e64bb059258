"""Accuracy metrics that several tasks share."""
