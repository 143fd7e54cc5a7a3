"""Facts about a parameter that hold on any layout."""

import torch


def full_shape(parameter: torch.Tensor) -> torch.Size:
    """Under ZeRO-3 a parameter is an empty placeholder that carries its real shape."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))
