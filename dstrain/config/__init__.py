"""Options and DeepSpeed configs: reading, checking and reconciling them. No torch here."""
