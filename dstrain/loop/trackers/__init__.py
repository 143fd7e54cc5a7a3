"""This package holds experiment trackers. They read the run's logs, so training never waits."""
