"""This package starts ranks, joins them in a process group, and describes their hardware."""
