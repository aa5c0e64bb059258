"""The training loop that every architecture uses, and its configuration."""
