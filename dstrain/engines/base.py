"""BaseEngine is what DDP and ZeRO share: overflow handling, the EMA, and checkpoint state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dstrain.checkpoint.adapter import plain_name
from dstrain.checkpoint.snapshot import gather_full
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.mesh import Axis
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, suggest
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import GROUP, GROUPS, Engine, Entry, Slice, Update
from dstrain.core.tensors import full_shape
from dstrain.engines.average import Average
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.parts import Part
from dstrain.engines.runner import (
    Runner,
    RunnerInOneBlock,
    give_every_weight_a_gradient,
    set_training,
    uneven_blocks,
)

MAX_SKIPS_IN_A_ROW = 3
# These entries of an optimizer's state are scalars, which torch keeps as tensors.
COUNTERS = ("step", "mu_product", "eta", "mu")


class BaseEngine(Engine, ABC):
    optimizer: Optimizer  # the inner one, not DeepSpeed's wrapper
    is_replicated: bool  # whether every rank owns all of the fp32 weights

    def __init__(self, model: nn.Module, plan: Plan, ranks: Ranks, loss_scale: LossScale) -> None:
        self.model = model
        self.ranks = ranks
        self.loss_scale = loss_scale
        everyone = Axis(ranks.size, ranks.rank)
        named = model.named_parameters()
        self._hold({p: Part(plain_name(n), tuple(full_shape(p)), everyone) for n, p in named})
        self._aliases = {
            plain_name(name): self.parts[parameter].name
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if plain_name(name) != self.parts[parameter].name
        }
        may_leave_unused = plan.options.ddp_find_unused_parameters
        self._runner: nn.Module = (RunnerInOneBlock if may_leave_unused else Runner)(model)
        self._undo = list(map(give_every_weight_a_gradient, uneven_blocks(self._runner)))
        set_training(model, True)
        self._skips_in_a_row = 0
        self._average: Average | None = None
        self._is_averaged = self._is_inspected = self._has_stepped = False

    def keep_average(self, decay: float) -> None:
        self._average = Average(decay, self._owned(for_writing=False))

    def step(
        self,
        hyperparameters: Mapping[str, Any],
        again: Callable[[], object],
        inspect: Callable[[], object],
    ) -> Update:
        self._check_not_averaged()
        for group in self.optimizer.param_groups:
            own = hyperparameters[GROUPS][group[GROUP]] if GROUPS in hyperparameters else {}
            group.update({key: x for key, x in {**hyperparameters, **own}.items() if key in group})

        def inspecting() -> None:
            self._is_inspected = True
            inspect()
            self._is_inspected = False

        # The norm is global, so every rank takes the same branches here.
        while not math.isfinite(norm := self._update(again, inspecting)):
            if not self.loss_scale.lower():
                break
            notice(f"fp16 overflow; running the step again at loss scale {self.loss_scale.value:g}")
            again()
        if math.isfinite(norm):
            self._skips_in_a_row, self._has_stepped = 0, True
            self.loss_scale.count_clean_update()
            if self._average:
                self._average.update(self._owned(for_writing=False))
            return Update(norm, applied=True)
        self._skips_in_a_row += 1
        if self.loss_scale.is_dynamic:
            raise UserError(
                f"the gradient{self._culprit(again)} overflows fp16 even at the minimum "
                "loss scale\nTrain with --precision bf16 or fp32."
            )
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"the gradient{self._culprit(again)} was not finite for {MAX_SKIPS_IN_A_ROW} steps "
                "in a row\nLower --learning_rate, and check the data and the model's weights."
            )
        notice("the gradient is not finite, so this update is skipped")
        return Update(math.nan, applied=False)

    def parameter(self, name: str) -> Tensor:
        self._check_name(name, self.trained | self.frozen)
        if name in self.frozen:
            weight = self._whole(name, self._unsharded)
            return weight.float() if weight.is_floating_point() else weight
        first, *others = [self._assembled(own) for key, own in self._owned(False) if key == name]
        return sum(others, first)

    def weights(self) -> dict[str, Tensor]:
        """Return every parameter, unsharded, on the CPU. Every rank must call this."""
        trained: dict[str, Tensor] = {}
        for name, own in self._owned(for_writing=False):
            full = self._assembled(own)
            trained[name] = trained[name] + full if name in trained else full
        return trained | {name: self.parameter(name) for name in self.frozen}

    def gradient(self, name: str) -> Tensor:
        self._check_name(name, self.trained)
        if not self._is_inspected:
            raise UserError(
                f"the gradient of {name} is not there to be read now\n"
                "Read it in on_backward, in its model's phase."
            )
        return self._whole(name, self._scaled_gradient).float() / self.loss_scale.value

    @contextmanager
    def averaged(self) -> Iterator[None]:
        if not self._average or self._is_averaged:
            yield
            return
        self._swap_average()
        try:
            yield
        except BaseException:
            if self.is_replicated or self.ranks.size == 1:  # Otherwise the swap is a collective.
                self._swap_average()
            raise
        self._swap_average()

    def state(self) -> Iterator[Entry]:
        self._check_not_averaged()
        yield from self._trained_state()
        if self._average:
            for name, own in self._average.slices:
                share = (
                    self.parts[self.trained[name]].share(own.values) if self.is_replicated else own
                )
                yield ("average", "parameters", name), share
        scale = self.loss_scale
        yield ("optimizer", "skips_in_a_row"), self._skips_in_a_row
        if scale.is_dynamic:
            yield ("optimizer", "loss_scale"), {"value": scale.value, "clean": scale.clean_updates}
        for alias, name in self._aliases.items():
            yield ("model", "aliases", alias), name
        for name, buffer in self._persistent_buffers().items():
            yield ("model", "buffers", name), buffer

    def frozen_state(self, without: Collection[str] = ()) -> Iterator[Entry]:
        """Yield this rank's shard of each frozen weight. These are saved only once in a run."""
        for parameter, part in self.parts.items():
            if part.name in self.frozen and part.name not in without:
                with self._gather(parameter):
                    yield ("model", "parameters", part.name), part.share(parameter)

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Any]) -> None:
        weights, optimizer = state["model"]["parameters"], state.get("optimizer", {})
        self._check_fit(weights)
        if optimizer and not optimizer.get("state") and self._has_stepped:
            self.optimizer.state.clear()  # The checkpoint is from before the first step.
        self._load_trained(weights, optimizer.get("state", {}))
        for parameter, part in self.parts.items():
            if part.name in self.frozen and part.name in weights:
                with self._gather(parameter):
                    parameter.copy_(part.read(weights[part.name], parameter))
        for name, buffer in self._persistent_buffers().items():
            buffer.copy_(state["model"]["buffers"][name].read_full())
        if self._average:
            self._average.load(state.get("average", state["model"])["parameters"])
        self._skips_in_a_row = optimizer.get("skips_in_a_row", 0)
        if self.loss_scale.is_dynamic and (scale := optimizer.get("loss_scale")):
            self.loss_scale.value, self.loss_scale.clean_updates = scale["value"], scale["clean"]

    def close(self) -> None:
        """Take the engine's hooks off the model."""
        while self._undo:
            self._undo.pop()()

    @abstractmethod
    def _update(self, again: Callable[[], object], inspect: Callable[[], object]) -> float:
        """Apply the gradient if it is finite, clear it, and return its norm before clipping."""

    @abstractmethod
    def _owned(self, for_writing: bool) -> Iterator[tuple[str, Slice]]:
        """Yield views of the fp32 weights that this rank updates. The caller must exhaust it."""

    @abstractmethod
    def _scaled_gradient(self, parameter: nn.Parameter) -> Tensor: ...

    @abstractmethod
    def _trained_state(self) -> Iterator[Entry]: ...

    @abstractmethod
    def _load_trained(self, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None: ...

    def _gather(self, parameter: nn.Parameter) -> AbstractContextManager[Any]:
        """Return a context in which the parameter is unsharded and may be written to."""
        return nullcontext()

    def _hold(self, parts: dict[nn.Parameter, Part]) -> None:
        """Name the parameters. Where a weight is split in two, either half stands for it."""
        self.parts = parts
        self.trained = {part.name: p for p, part in parts.items() if p.requires_grad}
        self.frozen = {part.name: p for p, part in parts.items() if not p.requires_grad}

    def _unsharded(self, parameter: nn.Parameter) -> Tensor:
        with self._gather(parameter):
            return parameter.detach().clone()

    def _whole(self, name: str, value_of: Callable[[nn.Parameter], Tensor]) -> Tensor:
        """Put the values of a weight's parts together on the CPU. Every rank must call this."""
        one = self.trained[name] if name in self.trained else self.frozen[name]
        if not self.parts[one].stripes:
            return value_of(one).cpu()
        shares = (part.share(value_of(p)) for p, part in self.parts.items() if part.name == name)
        first, *others = (gather_full(share, self.ranks) for share in shares)
        return sum(others, first)

    def _swap_average(self) -> None:
        assert self._average is not None
        self._average.swap_with(self._owned(for_writing=True))
        self._is_averaged = not self._is_averaged

    def _check_not_averaged(self) -> None:
        if self._is_averaged:
            raise UserError(
                "the model has its averaged weights now, in an evaluation or after a failed one\n"
                "Do this in another hook, or make a new Trainer."
            )

    def _assembled(self, own: Slice) -> Tensor:
        return (
            own.values.to("cpu", copy=True) if self.is_replicated else gather_full(own, self.ranks)
        )

    def _check_name(self, name: str, known: Collection[str]) -> None:
        if name not in known:
            raise UserError(f"the model has no such parameter as {name}; {suggest(name, known)}")

    def _check_fit(self, weights: Mapping[str, Any]) -> None:
        parameters = self.trained | self.frozen
        shapes = {part.name: part.shape for part in self.parts.values()}
        for name in (*self.trained, *weights):
            stored = weights[name].shape if name in weights else None
            if stored != shapes.get(name):
                problem = f"{stored or 'absent'} there and {shapes.get(name) or 'absent'} here"
            elif weights[name].dtype.is_floating_point != parameters[name].is_floating_point():
                problem = f"{weights[name].dtype} there and {parameters[name].dtype} here"
            else:
                continue
            raise UserError(
                f"the checkpoint does not fit this model: {name} is {problem}\n"
                "Name the model that it was trained from."
            )

    def _persistent_buffers(self) -> dict[str, Tensor]:
        persistent = self.model.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.model.named_buffers() if name in persistent}

    def _culprit(self, again: Callable[[], object]) -> str:
        """Rerun the step, and return " of <name>" for the first weight with a bad gradient."""
        bad: list[str] = []

        def check(name: str) -> Callable[[Tensor], None]:
            return lambda grad: None if grad.isfinite().all() else bad.append(name)

        hooks = [parameter.register_hook(check(name)) for name, parameter in self.trained.items()]
        again()
        for hook in hooks:
            hook.remove()
        names = [name for seen in self.ranks.gather(bad[:1]) for name in seen]
        return f" of {names[0]}" if names else ""


def plain_scalar(value: Any) -> Any:
    """Return a 0-d tensor as a number, since kernels differ on whether counters are tensors."""
    return value.item() if isinstance(value, Tensor) and value.ndim == 0 else value


def torch_scalar(key: str, value: Any, optimizer: Optimizer, device: torch.device) -> Any:
    """Return a stored counter as the tensor that torch's optimizers expect."""
    if key not in COUNTERS:
        return value
    on_device = optimizer.defaults.get("fused") or key in ("eta", "mu")
    return torch.tensor(float(value), device=device if on_device else "cpu")
