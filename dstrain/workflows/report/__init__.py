"""`dstrain report`: runs as one HTML page. Nothing here imports torch."""
