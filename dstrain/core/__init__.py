"""This package holds what every layer uses: protocols, errors, files, ranks and logs."""
