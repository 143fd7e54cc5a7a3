"""Writing, publishing, reading and exporting the format of docs/checkpoint-format.md."""
