"""Fine-tuning a Hugging Face model, and evaluating, predicting and chatting with the result."""
