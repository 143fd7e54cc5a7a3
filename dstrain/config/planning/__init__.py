"""From options, a DeepSpeed config and a few sizes to a plan. Pure functions; no torch."""
