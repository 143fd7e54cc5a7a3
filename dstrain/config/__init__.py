"""This package reads, checks and reconciles run options and DeepSpeed configs, without torch."""
