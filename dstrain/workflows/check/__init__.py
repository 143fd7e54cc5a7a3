"""This package holds `dstrain.check`, which compares a few steps of a run with plain PyTorch."""
