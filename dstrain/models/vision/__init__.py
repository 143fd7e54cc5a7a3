"""Vision-language models: their inputs, and their vision tower and projector."""
