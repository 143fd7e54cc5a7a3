"""This package implements `dstrain report`, an HTML page of runs. It never imports torch."""
