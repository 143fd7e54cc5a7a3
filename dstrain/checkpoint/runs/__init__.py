"""This package manages a run's output folder: which run owns it, and where that run resumes."""
