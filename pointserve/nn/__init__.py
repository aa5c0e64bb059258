"""Torch building blocks that the networks share. CPU serving never imports this package."""
