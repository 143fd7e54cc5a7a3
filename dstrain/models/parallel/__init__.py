"""Splitting a model's work between ranks: along the sequence, within layers, or by expert."""
