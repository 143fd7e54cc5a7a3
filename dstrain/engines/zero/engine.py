"""ZeroEngine runs ZeRO stages 1 to 3 behind the Engine protocol."""

import contextlib
import copy
import io
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, TypeVar

import deepspeed
import torch
from torch import Tensor, nn

from dstrain.checkpoint.stored import StoredTensor
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.process import when_call_ends
from dstrain.core.protocols import Entry, Slice
from dstrain.core.tensors import LEAF_MODULE
from dstrain.engines.base import COUNTERS, BaseEngine, plain_scalar, torch_scalar
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.optim.eight_bit import AdamW8bit, finish_loading, state_to_save
from dstrain.engines.runner import Runner, set_training, uneven_blocks
from dstrain.engines.zero import internals, splits

T = TypeVar("T")


class HeldGradients:
    """This accumulates gradients in fp32 until a step's last micro-batch, to reduce them once."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.is_holding = False
        self.sums: dict[nn.Parameter, Tensor] = {}
        self._hooks = []
        for parameter in parameters:
            self._hooks.append(parameter.register_hook(partial(self._add_held, parameter)))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._hold))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _hold(self, parameter: nn.Parameter) -> None:
        if self.is_holding and (gradient := parameter.grad) is not None:
            held, parameter.grad = self.sums.get(parameter), None
            self.sums[parameter] = gradient.float() if held is None else held.add_(gradient)

    def _add_held(self, parameter: nn.Parameter, gradient: Tensor) -> Tensor | None:
        if self.is_holding or parameter not in self.sums:
            return None
        return self.sums.pop(parameter).add_(gradient).to(gradient.dtype)


class ZeroEngine(BaseEngine):
    is_replicated = False
    _is_unsharded = False

    def __init__(
        self, model: nn.Module, optimizer: Any, plan: Plan, ranks: Ranks, scale: LossScale
    ) -> None:
        """If the mesh splits weights, `optimizer` is a function that DeepSpeed then calls."""
        super().__init__(model, plan, ranks, scale)
        self._buffer_names: Mapping[str, Any] | None = None
        if plan.mesh.splits_weights:
            self._split_and_initialize(optimizer, plan)
        else:
            self._engine = _initialize(self._runner, optimizer, copy.deepcopy(plan.ds_config))
        is_stage_3 = plan.sharding.shards_weights
        kind = internals.PartitionedShards if is_stage_3 else internals.ReplicatedShards
        self._shards = kind(self._engine, self.parts, ranks.mesh)
        self.optimizer = self._shards.optimizer
        if isinstance(self.optimizer, AdamW8bit):
            for flat, pieces in self._shards.partitions(for_writing=False):
                self.optimizer.set_pieces(flat, [(piece.start, piece.within) for piece in pieces])
        self._held = (
            HeldGradients(p for p in self.parts if p.requires_grad)
            if plan.tradeoffs.reduces_once
            else None
        )
        if plan.options.max_grad_value:
            internals.clip_values_before_each_step(self.optimizer, plan.options.max_grad_value)

    def forward(self, compute: Callable[[nn.Module], T], *, last: bool) -> T:
        set_training(self.model, True)
        if self._held:
            self._held.is_holding = not last
            internals.hold_reduction(self._engine, not last)
        output: T = self._engine(compute)
        return output

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        if not self._is_unsharded:
            return _infer(self._engine, compute)
        set_training(self.model, False)
        with torch.no_grad(), internals.autocast(self._engine):
            return compute(self.model)

    @contextlib.contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gather all of ZeRO-3's weights once. Within the block, `infer` is no collective."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.without_hooks(self._engine))
            for dtype in dict.fromkeys(one.dtype for one in self.parts):
                alike = [one for one in self.parts if one.dtype == dtype]
                stack.enter_context(deepspeed.zero.GatheredParameters(alike))
            stack.callback(setattr, self, "_is_unsharded", False)
            self._is_unsharded = True
            yield

    def backward(self, loss: Tensor) -> None:
        if self._engine.fp16_enabled():
            internals.fix_loss_scale(self._engine, self.loss_scale.value)
        # DeepSpeed averages gradients over the ranks, but these shares of the loss must be summed.
        self._engine.backward(loss * self.ranks.mesh.data.size, scale_wrt_gas=False)

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        internals.finish_writes()

    def close(self) -> None:
        if self._held:
            self._held.close()
        self._engine.destroy()
        super().close()

    def _split_and_initialize(self, make_optimizer: Any, plan: Plan) -> None:
        before = {part.name: part for part in self.parts.values()}
        self._buffer_names = dict.fromkeys(self._persistent_buffers())
        self._hold({})  # The weights that DeepSpeed replaces must be freed as it goes.
        self._undo.append(restore := internals.keeping_parallel_state())
        when_call_ends(restore)
        vars(self._runner)["config"] = self.model.config  # It reads the heads and experts there.
        self._engine = _initialize(self._runner, make_optimizer, copy.deepcopy(plan.ds_config))
        internals.skip_input_check(self._engine)
        self._hold(splits.parts_of(self.model, before, self.ranks.mesh))

    def _persistent_buffers(self) -> dict[str, Tensor]:
        if self._buffer_names is None:
            return super()._persistent_buffers()
        return splits.buffers_of(self.model, self._buffer_names)

    def _owned(self, for_writing: bool) -> Iterator[tuple[str, Slice]]:
        for flat, pieces in self._shards.partitions(for_writing):
            yield from ((piece.part.name, _slice(flat, piece)) for piece in pieces)

    def _scaled_gradient(self, parameter: nn.Parameter) -> Tensor:
        return internals.full_gradient(self._engine, parameter)

    def _update(self, again: Callable[[], object], inspect: Callable[[], object]) -> float:
        if self._held and self._held.sums:
            raise UserError(
                "a weight got a gradient in one micro-batch, but none in the step's last\n"
                "Freeze the weights that only some examples use."
            )
        with internals.inspect_before_update(self._engine, inspect):
            self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        return float(self._engine.get_global_grad_norm())

    def _gather(self, parameter: nn.Parameter) -> AbstractContextManager[Any]:
        return gather(parameter)

    def _trained_state(self) -> Iterator[Entry]:
        for flat, pieces in self._shards.partitions(for_writing=False):
            state = state_to_save(self.optimizer, flat)
            for piece in pieces:
                yield ("model", "parameters", piece.part.name), _slice(flat, piece)
                for key, value in state.items():
                    is_sliced = isinstance(value, Tensor) and value.shape == flat.shape
                    share = _slice(value, piece) if is_sliced else plain_scalar(value)
                    yield ("optimizer", "state", piece.part.name, key), share

    def _load_trained(self, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        for flat, pieces in self._shards.partitions(for_writing=True):
            for piece in pieces:
                flat[piece.within].copy_(_read(weights[piece.part.name], piece))
                for key, stored in state.get(piece.part.name, {}).items():
                    self._load_piece(flat, piece, key, stored)
            finish_loading(self.optimizer, flat)
        internals.replay_adam_steps(self.optimizer)

    def _load_piece(self, flat: Tensor, piece: internals.Piece, key: str, stored: Any) -> None:
        state = self.optimizer.state[flat]
        if key in COUNTERS and internals.is_deepspeeds(self.optimizer):
            state[key] = int(stored)
        elif not isinstance(stored, StoredTensor):
            state[key] = torch_scalar(key, stored, self.optimizer, flat.device)
        else:
            if key not in state:
                state[key] = torch.zeros_like(flat)
            state[key][piece.within].copy_(_read(stored, piece))


class ShardedInference:
    """This runs inference on ZeRO-3's sharded weights, with no optimizer."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        config = copy.deepcopy(plan.ds_config or {})
        for section in ("optimizer", "scheduler", "tensor_parallel", "expert_parallel"):
            config.pop(section, None)
        config["zero_optimization"].pop("offload_optimizer", None)
        self._engine = _initialize(Runner(model.eval()), None, config)

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        return _infer(self._engine, compute)


def gather(parameter: nn.Parameter) -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(parameter, 0)
    return context


def _initialize(runner: Any, optimizer: Any, config: Any) -> Any:
    for block in uneven_blocks(runner):
        # Gather the block as one unit, or ranks that call different experts would disagree.
        deepspeed.utils.set_z3_leaf_module(block, True)
    if config["zero_optimization"]["stage"] == 3:
        name, first = next(runner.model.named_parameters())
        if not (first.is_floating_point() or hasattr(first, "ds_id")):
            raise UserError(
                f"ZeRO-3 takes the model's dtype from its first parameter, but {name} is "
                f"{first.dtype}\nMake it a buffer, or use stage 2 or lower."
            )
        for module in runner.model.modules():
            if getattr(module, LEAF_MODULE, False):
                deepspeed.utils.set_z3_leaf_module(module, True)
    for offload in map(config["zero_optimization"].get, ("offload_optimizer", "offload_param")):
        if offload and offload.get("nvme_path"):  # DeepSpeed opens its swap files at every step
            offload["nvme_path"] = str(Path(offload["nvme_path"]).absolute())
    with contextlib.redirect_stdout(io.StringIO()):
        engine, *_ = deepspeed.initialize(
            model=runner,
            optimizer=optimizer,
            # Override the config's scheduler with none, because the loop sets the learning rate.
            lr_scheduler=(lambda _: None) if optimizer else None,
            config=config,
            dist_init_required=False,
        )
    if config["zero_optimization"]["stage"] == 3:
        # DeepSpeed has made some leaf modules of its own, such as Mixtral's block of experts.
        for leaf in set(deepspeed.utils.get_z3_leaf_modules(runner)) - set(uneven_blocks(runner)):
            leaf.register_forward_pre_hook(_expose_input, with_kwargs=True, prepend=True)
    return engine


def _expose_input(leaf: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Make a leaf module's first input positional, and make it require a gradient.

    ZeRO-3 reduces the module's gradients once such inputs have theirs; with none, it does so early.
    """
    _, first, *_ = signature(type(leaf).forward).parameters
    states, *rest = arguments or [keywords.pop(first)]
    is_float = isinstance(states, Tensor) and states.is_floating_point()
    if torch.is_grad_enabled() and is_float and not states.requires_grad:
        states = states.detach().requires_grad_()
    return (states, *rest), keywords


def _infer(engine: Any, compute: Callable[[nn.Module], T]) -> T:
    set_training(engine.module.model, False)
    try:
        with torch.no_grad():
            output: T = engine(compute)
    except Exception:
        internals.release_parameters(engine)
        raise
    finally:
        if not engine.global_steps:
            internals.forget_trace(engine)
    return output


def _slice(flat: Tensor, piece: internals.Piece) -> Slice:
    part, values = piece.part, flat.detach()[piece.within]
    return Slice(part.shape, piece.start, values, part.stripes, piece.is_copy)


def _read(stored: StoredTensor, piece: internals.Piece) -> Tensor:
    return stored.read(piece.start, piece.length, stripes=piece.part.stripes)
