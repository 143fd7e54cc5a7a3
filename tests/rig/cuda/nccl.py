"""An "nccl" backend for the simulated device: gloo, with NCCL's refusal of CPU tensors."""

import functools

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor"),
    *("all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"),
)
_gloo_groups = set()


def install():
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def start(backend, **keywords):
        init_process_group("gloo", **keywords)
        if backend == "gloo":
            _gloo_groups.add(dist.group.WORLD)

    def add_group(*arguments, backend=None, **keywords):
        group = new_group(*arguments, backend="gloo", **keywords)
        if (backend or _backend_of()) == "gloo":
            _gloo_groups.add(group)
        return group

    vars(dist).update(init_process_group=start, new_group=add_group, get_backend=_backend_of)
    for name in filter(vars(dist).__contains__, _COLLECTIVES):
        setattr(dist, name, _checked(getattr(dist, name)))
    dist.isend, dist.irecv = _not_from_a_gpu(dist.isend), _not_from_a_gpu(dist.irecv)
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP times itself with CUDA's events.


def _backend_of(group=None):
    return "gloo" if (group or dist.group.WORLD) in _gloo_groups else "nccl"


def _checked(collective):
    @functools.wraps(collective)
    def run(*arguments, **keywords):
        leaves = tree_leaves((arguments, keywords))
        group = next((one for one in leaves if isinstance(one, dist.ProcessGroup)), None)
        if _backend_of(group) == "nccl":
            for tensor in filter(torch.is_tensor, leaves):
                assert tensor.is_cuda, "No backend type associated with device type cpu"
                assert tensor.is_contiguous(), "Tensors must be contiguous"
        return collective(*arguments, **keywords)

    return run


def _not_from_a_gpu(transfer):
    def run(tensor, *arguments, group=None, **keywords):
        assert tensor.is_cpu or _backend_of(group) == "nccl", "gloo cannot send a CUDA tensor"
        return transfer(tensor, *arguments, **keywords | ({"group": group} if group else {}))

    return run
