"""This package is the DeepSpeed engine. Nothing outside it imports DeepSpeed."""
