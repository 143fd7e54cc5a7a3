"""What a run learns: each task turns micro-batches into loss sums."""
