"""Engines: a model and its optimizer spread over the ranks, by DDP or by DeepSpeed."""
