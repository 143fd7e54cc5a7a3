"""What every layer uses: protocols, errors, files, seeding, tensors, ranks and logs."""
