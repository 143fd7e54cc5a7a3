"""This package holds `dstrain.Trainer`, which trains your own PyTorch module on the same loop."""
