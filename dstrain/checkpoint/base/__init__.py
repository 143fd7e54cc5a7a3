"""Reads a base model's files one tensor at a time, and quantises or dequantises what is read."""
