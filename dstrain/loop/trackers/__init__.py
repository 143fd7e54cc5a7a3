"""Experiment trackers. Each is fed from the run's own files, so training never waits for one."""
