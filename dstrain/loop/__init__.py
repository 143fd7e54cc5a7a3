"""The training loop, with its metrics, evaluation, callbacks and trackers."""
