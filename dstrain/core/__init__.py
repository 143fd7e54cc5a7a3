"""This package holds what every layer uses: protocols, errors, files, ranks and logs."""

import os

# Importing torch_xla sets this variable, and transformers or peft may soon import it.
ASKS_FOR_XLA = "PJRT_DEVICE" in os.environ
