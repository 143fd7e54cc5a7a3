"""This package reads and validates DeepSpeed configs, and turns their values into options."""
