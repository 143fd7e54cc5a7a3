"""The user's own module, data, loss and optimizer, fitted to the loop's protocols."""
