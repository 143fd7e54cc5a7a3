"""`dstrain.check`: a few steps of a run beside a plain reference."""
