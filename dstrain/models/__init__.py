"""Hugging Face models: finding and loading them, and running them without waste."""
