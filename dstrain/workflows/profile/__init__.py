"""This package implements `dstrain.profile`, which shows where a step's time and memory go."""
