"""This package reads the Hugging Face Trainer's checkpoints, with or without DeepSpeed's files."""
