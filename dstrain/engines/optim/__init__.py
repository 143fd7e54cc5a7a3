"""This package builds optimizers, their parameter groups and learning-rate schedules by name."""
