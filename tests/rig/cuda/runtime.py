"""`torch.cuda` for the simulated device: an H100 whose streams finish their work at once."""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # These two look for Triton and CUDA's libraries if they find a GPU.
import transformers.modeling_utils  # noqa: F401

MEMORY = 79 * 2**30
generator = torch.Generator()
synchronize = mock.Mock()  # Tests count its calls.


class _Stream:
    """A stream or an event, with nothing ever left to wait for."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *_, **__: True


def _always(value):
    return lambda *_, **__: value


def _seed(seed):
    generator.manual_seed(seed + 1)  # The same seed must give other numbers than on the CPU.


def _clone(storage):
    """torch's own needs a constructor that a CPU build refuses for CUDA."""
    as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return as_bytes.clone().untyped_storage()


def install(library, index, count):
    library.install(index, ctypes.c_void_p(generator._cdata))
    for name in ("allocated_bytes", "most_allocated_bytes"):
        getattr(library, name).restype = ctypes.c_int64

    def properties(device=None):
        number = torch.cuda._get_device_index(device, optional=True)
        memory = {"total_memory": MEMORY, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        cores = {"major": 9, "minor": 0, "multi_processor_count": 132}
        return SimpleNamespace(name="NVIDIA H100 80GB HBM3", uuid=number, **memory, **cores)

    def allocated(*_):
        return library.allocated_bytes()

    def most_allocated(*_):
        return library.most_allocated_bytes()

    vars(torch.cuda).update(
        dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), _always(True)),
        **dict.fromkeys(("_lazy_init", "init", "empty_cache"), _always(None)),
        **dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), _Stream),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), allocated),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), most_allocated),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
        # torch.compile hashes these two, which it could not do with ctypes' functions.
        _exchange_device=lambda index: library.exchange_device(index),
        _maybe_exchange_device=lambda index: library.exchange_device(index),
        device_count=_always(count),
        current_device=lambda: library.exchange_device(-1),
        set_device=lambda device: library.exchange_device(torch.cuda._get_device_index(device)),
        get_device_properties=properties,
        get_rng_state=lambda *_: generator.get_state(),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state=lambda state, *_: generator.set_state(state),
        mem_get_info=lambda *_: (MEMORY - allocated(), MEMORY),
        memory_stats=_always({}),
        reset_peak_memory_stats=lambda *_: library.reset_peak(),
        is_current_stream_capturing=_always(False),
        stream=lambda _: contextlib.nullcontext(),
        synchronize=synchronize,
    )
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _always(None)
    torch.UntypedStorage.clone = _clone
    torch.Tensor.record_stream = _always(None)
    torch.Tensor.pin_memory = lambda tensor: tensor.cpu()
    torch.Tensor.is_pinned = lambda tensor: tensor.is_cpu
    torch.autograd.set_multithreading_enabled(False)
