"""What a user asks for. This is the one layer that puts concrete classes together."""
