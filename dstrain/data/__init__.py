"""This package turns rows on disk into the micro-batches of each training step.

Start at `corpus.open_corpus`, which reads and tokenises the data. `order` and `stream` then choose
each step's examples, `micro_batches` assigns them to ranks, and `loader` collates them.
"""
