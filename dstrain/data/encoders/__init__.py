"""Rows to examples, for each task: tokens, the mask, and the length limit."""
