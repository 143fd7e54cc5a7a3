"""Hearing from Ray Train that a machine is about to be preempted. Ray sends no signal."""

import sys
from collections.abc import Callable


def preemption_check(world_size: int) -> Callable[[], bool]:
    """Return a function that tells whether Ray has announced a preemption.

    Inside a Ray Train worker it is a barrier, so every rank must call it equally often.
    """
    train = sys.modules.get("ray.train")
    if train is None or not hasattr(train, "get_preemption_info"):
        return lambda: False
    try:
        if train.get_context().get_world_size() != world_size:  # the workers are not these ranks
            return lambda: False
    except (RuntimeError, DeprecationWarning):  # as Ray raises outside a worker, and in Ray Tune
        return lambda: False
    return lambda: train.get_preemption_info() is not None
