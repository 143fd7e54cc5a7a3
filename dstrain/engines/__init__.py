"""An engine trains a model and its optimizer across the ranks, with DDP or with DeepSpeed."""
