"""`dstrain.Trainer`: training your own PyTorch module on the same loop as every other run."""
