"""A run as it lies in its output folder: whose it is, and where it goes on from."""
