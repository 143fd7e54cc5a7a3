"""Observers of the loop."""
