"""DeepSpeed configs: read, translated, checked, adopted into the options, and filled in."""
