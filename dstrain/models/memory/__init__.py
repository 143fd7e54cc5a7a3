"""Measuring a model and its data without weights, for the estimate that planning makes."""
