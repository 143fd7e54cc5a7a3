"""What both engines do alike: guard each update, and name their state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dstrain.checkpoint.adapter import plain_name
from dstrain.distributed.ranks import Ranks
from dstrain.engines.experts import expert_blocks, give_every_expert_a_gradient
from dstrain.engines.loss_scale import LossScale
from dstrain.errors import UserError
from dstrain.messages import notice
from dstrain.protocols import Engine, Entry, Slice, Update

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MAX_SKIPS_IN_A_ROW = 3
# The numbers in an optimizer's state that torch keeps as tensors.
COUNTERS = ("step", "mu_product", "eta", "mu")


class Runner(nn.Module):
    """Runs any function of the model as one forward pass, which is what DDP and ZeRO hook."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[nn.Module], T]) -> T:
        return compute(self.model)


def set_training(model: nn.Module, is_training: bool) -> None:
    if model.training != is_training:
        model.train(is_training)


class BaseEngine(Engine, ABC):
    optimizer: Optimizer  # the one that does the arithmetic

    def __init__(self, model: nn.Module, ranks: Ranks, loss_scale: LossScale) -> None:
        self.model = model
        self.ranks = ranks
        self.loss_scale = loss_scale
        named = {plain_name(name): parameter for name, parameter in model.named_parameters()}
        self.trained = {name: p for name, p in named.items() if p.requires_grad}
        self.frozen = {name: p for name, p in named.items() if not p.requires_grad}
        for block in expert_blocks(model):
            give_every_expert_a_gradient(block)
        model.train()  # peft's new layers are in training mode, whatever the model's is
        self._skips_in_a_row = 0

    def step(self, hyperparameters: Mapping[str, Any], again: Callable[[], object]) -> Update:
        for group in self.optimizer.param_groups:
            group.update({name: value for name, value in hyperparameters.items() if name in group})
        # The norm is over all ranks, so they all take the same way through this method.
        while not math.isfinite(norm := self._update(again)) and self.loss_scale.lower():
            notice(f"fp16 overflow; running the step again at loss scale {self.loss_scale.value:g}")
            again()
        if math.isfinite(norm):
            self._skips_in_a_row = 0
            self.loss_scale.count_clean_update()
            return Update(norm, applied=True)
        self._skips_in_a_row += 1
        if self.loss_scale.is_dynamic:
            raise UserError(
                f"the gradient{self._culprit(again)} overflows fp16 even at the minimum "
                "loss scale\n"
                "Train with --precision bf16 or fp32."
            )
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"the gradient{self._culprit(again)} was not finite for {MAX_SKIPS_IN_A_ROW} steps "
                "in a row\nLower --learning_rate, and check the data and the model's weights."
            )
        notice("the gradient is not finite, so this update is skipped")
        return Update(math.nan, applied=False)

    def state(self) -> Iterator[Entry]:
        yield from self._trained_state()
        scale = self.loss_scale
        yield ("optimizer", "skips_in_a_row"), self._skips_in_a_row
        if scale.is_dynamic:
            yield ("optimizer", "loss_scale"), {"value": scale.value, "clean": scale.clean_updates}
        first_names: dict[nn.Parameter, str] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if first_names.setdefault(parameter, name) != name:
                yield ("model", "aliases", plain_name(name)), plain_name(first_names[parameter])
        for name, buffer in self._persistent_buffers().items():
            yield ("model", "buffers", name), buffer

    def frozen_state(self, without: Collection[str] = ()) -> Iterator[Entry]:
        """This rank's share of the weights that are not trained, and so are saved only once."""
        for name, parameter in self.frozen.items():
            if name not in without:
                with self._whole(parameter):
                    yield ("model", "parameters", name), even_share(parameter, self.ranks)

    @torch.no_grad()
    def load_state(self, state: Mapping[str, Any]) -> None:
        weights, optimizer = state["model"]["parameters"], state.get("optimizer", {})
        self._check_fit(weights)
        self._load_trained(weights, optimizer.get("state", {}))
        for name, parameter in self.frozen.items():
            if name in weights:
                with self._whole(parameter):
                    parameter.copy_(weights[name].read_whole())
        for name, buffer in self._persistent_buffers().items():
            buffer.copy_(state["model"]["buffers"][name].read_whole())
        self._skips_in_a_row = optimizer.get("skips_in_a_row", 0)
        if self.loss_scale.is_dynamic and (scale := optimizer.get("loss_scale")):
            self.loss_scale.value, self.loss_scale.clean_updates = scale["value"], scale["clean"]

    @abstractmethod
    def _update(self, again: Callable[[], object]) -> float:
        """Apply the gradient if it is finite, clear it, and return its norm before clipping."""

    @abstractmethod
    def _trained_state(self) -> Iterator[Entry]: ...

    @abstractmethod
    def _load_trained(self, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None: ...

    def _whole(self, parameter: nn.Parameter) -> AbstractContextManager[Any]:
        """While inside, the parameter has all its elements, and may be written to."""
        return nullcontext()

    def _check_fit(self, weights: Mapping[str, Any]) -> None:
        parameters = self.trained | self.frozen
        # Under ZeRO-3 a parameter is an empty placeholder that carries its real shape.
        shapes = {name: tuple(getattr(p, "ds_shape", p.shape)) for name, p in parameters.items()}
        for name in (*self.trained, *weights):
            stored = weights[name].shape if name in weights else None
            if stored != shapes.get(name):
                raise UserError(
                    f"the checkpoint does not fit this model: {name} is {stored or 'absent'} there "
                    f"and {shapes.get(name) or 'absent'} here\n"
                    "Name the model that it was trained from."
                )

    def _persistent_buffers(self) -> dict[str, Tensor]:
        persistent = self.model.state_dict(keep_vars=True)
        return {name: buffer for name, buffer in self.model.named_buffers() if name in persistent}

    def _culprit(self, again: Callable[[], object]) -> str:
        """Run the step once more, watching: the first gradient to go bad is nearest the cause."""
        bad: list[str] = []

        def watch(name: str) -> Callable[[Tensor], None]:
            return lambda grad: None if grad.isfinite().all() else bad.append(name)

        hooks = [parameter.register_hook(watch(name)) for name, parameter in self.trained.items()]
        again()
        for hook in hooks:
            hook.remove()
        names = [name for seen in self.ranks.gather(bad[:1]) for name in seen]
        return f" of {names[0]}" if names else ""


def even_share(tensor: Tensor, ranks: Ranks) -> Slice:
    """This rank's part of a tensor that every rank holds."""
    size = math.ceil(tensor.numel() / ranks.size)
    start = min(size * ranks.rank, tensor.numel())
    return Slice(tuple(tensor.shape), start, tensor.detach().flatten()[start : start + size])


def plain_scalar(value: Any) -> Any:
    """Counters are stored as numbers, since kernels differ on whether they are tensors."""
    return value.item() if isinstance(value, Tensor) and value.ndim == 0 else value


def torch_scalar(key: str, value: Any, optimizer: Optimizer, device: torch.device) -> Any:
    """The reverse of `plain_scalar`, for torch's optimizers."""
    if key not in COUNTERS:
        return value
    on_device = optimizer.defaults.get("fused") or key in ("eta", "mu")
    return torch.tensor(float(value), device=device if on_device else "cpu")
