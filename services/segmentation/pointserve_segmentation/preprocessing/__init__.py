"""Transforms any outdoor cloud into scans like those that a model was trained on. Independent of the network."""
