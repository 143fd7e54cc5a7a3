"""dstrain measured beside its peers. Run each module with `python -m` from the repository root."""
