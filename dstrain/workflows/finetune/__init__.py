"""This package fine-tunes a Hugging Face model, and evaluates, predicts and chats with it."""
