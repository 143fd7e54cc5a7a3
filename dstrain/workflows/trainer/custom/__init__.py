"""This package adapts the user's own module, data, loss and optimizer to the loop's protocols."""
