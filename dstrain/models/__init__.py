"""This package finds and loads Hugging Face models, adapts them, and runs their forward passes.

Start at `ModelSource` (the files), `ModelLoader` (the weights) and `ForwardPath` (the computation).
"""
