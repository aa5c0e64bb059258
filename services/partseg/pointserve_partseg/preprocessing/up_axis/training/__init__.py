"""Training of the up-axis network. Run this package with `python -m`."""
