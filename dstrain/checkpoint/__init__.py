"""This package writes, reads and exports checkpoints (see docs/checkpoint-format.md)."""
