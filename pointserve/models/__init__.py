"""Model directories: their cards, networks and weights."""
