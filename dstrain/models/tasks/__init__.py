"""This package defines the tasks, which turn micro-batches into loss sums. See `TaskSpec`."""
