"""Quantised base models: which weights are quantised, how they load, and how they compute."""
