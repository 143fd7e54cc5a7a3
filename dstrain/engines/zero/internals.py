"""Only this module uses DeepSpeed's private attributes. pyproject.toml bounds its version."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.fp16.loss_scaler import LossScaler
from torch import Tensor, nn
from torch.optim import Optimizer

from dstrain.core.distributed.mesh import Mesh
from dstrain.core.errors import UserError
from dstrain.core.process import override
from dstrain.engines.parts import Part
from dstrain.engines.zero import gloo


@dataclass(frozen=True)
class Piece:
    """A piece is the range of one parameter that lies in one of this rank's flat partitions."""

    part: Part
    start: int  # in the flattened parameter
    length: int  # 0 if this rank holds none of it
    offset: int  # in the partition
    is_copy: bool  # Another tensor-parallel rank holds the same range of the same weight.

    @property
    def within(self) -> slice:
        return slice(self.offset, self.offset + self.length)


Partition = tuple[Tensor, list[Piece]]


class _Shards:
    def __init__(self, engine: Any, parts: Mapping[nn.Parameter, Part], mesh: Mesh) -> None:
        self._zero, self._parts, self._mesh = engine.optimizer, parts, mesh
        self.optimizer: Optimizer = engine.optimizer.optimizer

    def _is_copy(self, part: Part, group: Any) -> bool:
        spans_all = dist.get_world_size(group) == self._mesh.world_size
        return bool(self._mesh.tensor.rank) and not (part.stripes or spans_all)


class ReplicatedShards(_Shards):
    """At stages 1 and 2 each parameter group is flattened, and a rank owns one range of it."""

    def partitions(self, for_writing: bool) -> Iterator[Partition]:
        zero = self._zero
        # bf16 with fp32 accumulation on stage 1 has a class of its own, with other names.
        if hasattr(zero, "bf16_groups"):
            groups, ranges = zero.bf16_groups, zero.bf16_partitioned_groups
        else:
            groups, ranges = zero.bit16_groups, zero.parallel_partitioned_bit16_groups
        for index, group in enumerate(self.optimizer.param_groups):
            own = ranges[index][dist.get_rank(ranks := zero.real_dp_process_group[index])]
            yield group["params"][0], [self._piece(one, own, ranks) for one in groups[index]]
        if for_writing:
            zero.update_lp_params()

    def _piece(self, parameter: nn.Parameter, own: Tensor, group: Any) -> Piece:
        """Return the overlap of a parameter and this rank's range, two views of one flat buffer.

        DeepSpeed's own `_hp_mapping` is wrong under round_robin_gradients.
        """
        part = self._parts[parameter]
        lead = int(own.storage_offset() - parameter.storage_offset())
        start, end = max(0, lead), min(parameter.numel(), lead + own.numel())
        if start >= end:
            return Piece(part, 0, 0, 0, is_copy=False)
        return Piece(part, start, end - start, start - lead, self._is_copy(part, group))


class PartitionedShards(_Shards):
    """At stage 3 every parameter is cut into equal shards, padded at the end."""

    def partitions(self, for_writing: bool) -> Iterator[Partition]:
        """Yield each flat partition. One on NVMe is in memory only until the next is asked for."""
        zero = self._zero
        if for_writing:
            zero.checkpoint_event_prologue()
        for index, parameters in enumerate(zero.fp16_groups):
            is_swapped = zero._swappable_optimizer_subgroup(index)
            if is_swapped:
                zero._optimizer_states_and_gradient_swap_in(index)
            yield zero.fp32_partitioned_groups_flat[index], [self._piece(p) for p in parameters]
            if for_writing:
                zero._reassign_or_swap_out_partitioned_parameters(index)
            if is_swapped and for_writing:
                zero._optimizer_states_and_gradient_swap_out(index)
            elif is_swapped:
                zero._release_swap_buffers(index)
        if for_writing:
            finish_writes()
            zero.checkpoint_event_epilogue()

    def _piece(self, parameter: Any) -> Piece:
        _, offset, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
        part, group = self._parts[parameter], parameter.ds_process_group
        start = min(size * dist.get_rank(group), parameter.ds_numel)
        length = min(size, parameter.ds_numel - start)
        return Piece(part, start, length, offset, self._is_copy(part, group))


def finish_writes() -> None:
    """Wait for writes to the weights, which ZeRO-3's all-gather stream would not wait for."""
    deepspeed.get_accelerator().synchronize()


@contextmanager
def inspect_before_update(engine: Any, inspect: Callable[[], object]) -> Iterator[None]:
    """Inside `step`, call `inspect` between the last reduction and the update."""

    def inspect_first(*arguments: Any) -> None:
        inspect()
        type(engine)._take_model_step(engine, *arguments)

    engine._take_model_step = inspect_first
    try:
        yield
    finally:
        del engine._take_model_step


def hold_reduction(engine: Any, is_held: bool) -> None:
    """Defer the reduction as `coalesce_grad_reduction` does, for any number of micro-batches."""
    engine.inside_no_sync_ctxt = engine.optimizer._coalesce_grad_reduction = is_held


def full_gradient(engine: Any, parameter: nn.Parameter) -> Tensor:
    if engine.zero_round_robin_gradients() and engine.zero_optimization_stage() < 3:
        raise UserError(
            "DeepSpeed cannot put a gradient together under round_robin_gradients\nTurn that off."
        )
    gradient: Tensor = deepspeed.utils.safe_get_full_grad(parameter)
    return gradient


def release_parameters(engine: Any) -> None:
    """Release the parameters that a forward pass had gathered when it raised."""
    if hasattr(engine.optimizer, "parameter_offload"):
        engine.optimizer.checkpoint_event_prologue()
        engine.optimizer.checkpoint_event_epilogue()
    elif engine.zero_optimization_stage() == 3:
        engine.optimizer.partition_all_parameters()


def forget_trace(engine: Any) -> None:
    """Discard ZeRO-3's prefetch trace, so that it records a training pass, not an evaluation."""
    if hasattr(engine.optimizer, "parameter_offload"):
        coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


@contextmanager
def without_hooks(engine: Any) -> Iterator[None]:
    """Release ZeRO-3's weights, and take off the hooks that would gather and release them."""
    release_parameters(engine)
    offload = engine.optimizer.parameter_offload
    handles = [*offload.forward_hooks, *offload.backward_hooks]
    tables = {id(table := one.hooks_dict_ref()): (table, table.copy()) for one in handles}
    for handle in handles:
        handle.hooks_dict_ref().pop(handle.id, None)
    try:
        yield
    finally:
        for table, before in tables.values():  # The order of a module's hooks matters.
            table.clear()
            table.update(before)


def autocast(engine: Any) -> Any:
    """Return the context of the config's `torch_autocast`, which the engine's forward enters."""
    return deepspeed.runtime.torch_autocast.autocast_if_enabled(engine)


def join_process_group(undo: ExitStack, on_shutdown: ExitStack) -> None:
    """Give DeepSpeed the existing process group, and faster gloo collectives until `undo`."""
    comm, ops = deepspeed.comm.comm, deepspeed.ops.__compatible_ops__
    # On a CPU, DeepSpeed would first compile a shared-memory op that only its inference uses.
    override(ops, undo, deepspeed_shm_comm=False)
    if comm.cdb is None:
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
        on_shutdown.callback(setattr, comm, "cdb", None)
        on_shutdown.callback(deepspeed.utils.groups._release_process_group_references)
    if dist.get_backend() == "gloo":  # DeepSpeed hands these host copies of a GPU's tensors.
        override(vars(comm.cdb), undo, reduce_scatter_function=gloo.reduce_scatter)
        override(vars(comm.cdb), undo, all_gather_function=gloo.all_gather)


def keeping_parallel_state() -> Callable[[], None]:
    """Return a function that removes the groups which AutoTP and AutoEP leave in DeepSpeed."""
    state = vars(deepspeed.utils.groups)
    names = [name for name in state if re.search("^mpu$|^_.*_PARALLEL_|^expert_tensor_", name)]
    before = {name: dict(one) if isinstance(one := state[name], dict) else one for name in names}

    def restore() -> None:
        state.update(before)
        deepspeed.set_autotp_mode(training=False)

    return restore


def skip_input_check(engine: Any) -> None:
    """Stop AutoTP from pickling the first input to compare it across ranks. Ours is a function."""
    if hook := getattr(engine, "first_dataloader_check", None):
        hook.remove()


def tensor_parallel_sizes(layer: Any) -> tuple[int, ...]:
    """Return each rank's rows or columns of a layer that AutoTP has split."""
    return tuple(layer._partition_sizes)


def is_autoep_block(module: nn.Module) -> bool:
    return getattr(module, "_is_autoep_layer", False)


def fix_loss_scale(engine: Any, value: float) -> None:
    """Replace DeepSpeed's dynamic scaler, which drops a step on overflow, with a fixed scale."""
    engine.optimizer.loss_scaler = LossScaler(value)


def is_deepspeeds(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("deepspeed.")


def clip_values_before_each_step(optimizer: Optimizer, limit: float) -> None:
    """Clamp the flat gradients before each update, once they are reduced and clipped by norm."""

    def clip(optimizer: Optimizer, _: Any, arguments: dict[str, Any]) -> None:
        # Stage 3 leaves the scaling to CPUAdam, which applies it as it reads each gradient.
        bound = limit / (arguments.get("grad_scale") or 1)
        for group in optimizer.param_groups:
            for flat in group["params"]:
                flat.grad.clamp_(-bound, bound)

    optimizer.register_step_pre_hook(clip)


def replay_adam_steps(optimizer: Optimizer) -> None:
    """Make the next step of a restored Adam kernel bit-exact.

    On a CPU it keeps beta to the power of the step in C++, as a running product. After a jump it
    calls pow(), which rounds differently, so the steps are replayed on a single number.
    """
    restored = [(flat, state) for flat, state in optimizer.state.items() if "exp_avg_sq" in state]
    if not is_deepspeeds(optimizer) or not restored or restored[0][0].device.type != "cpu":
        return
    scratch = torch.zeros(1)
    scratch.grad = torch.zeros(1)
    groups = optimizer.param_groups
    optimizer.param_groups = [groups[0] | {"params": [scratch]}]
    for _ in range(restored[0][1]["step"]):
        optimizer.step()
    optimizer.param_groups = groups
    optimizer.state.pop(scratch, None)
