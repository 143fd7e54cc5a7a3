"""This package holds the built-in callbacks, which log a run and ask it to save or stop."""
