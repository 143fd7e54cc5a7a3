"""This package holds the entry points. It is the only layer that wires up concrete classes."""
