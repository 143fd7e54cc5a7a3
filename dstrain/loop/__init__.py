"""This package holds the training loop, with its metrics, evaluation, callbacks and trackers."""
