"""Optimizers by name, their parameter groups, and learning-rate schedules."""
