"""A plan in, finished parts out. This is the one place that names concrete classes."""
