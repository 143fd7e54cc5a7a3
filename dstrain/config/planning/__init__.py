"""This package plans a run (batch split, ZeRO stage, memory) in pure functions, without torch."""
