"""This package measures a model and its data without loading weights, for the memory estimate."""
