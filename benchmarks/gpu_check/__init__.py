"""The acceptance test for a GPU node. It needs no network, and makes its own models and data."""
