"""Changes to a model's layers: skipping positions without a target, and checkpointing."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.config.planning.run_plan import Tradeoffs
from dstrain.core.distributed import xla
from dstrain.core.errors import UserError, first_line

WANTED = "wanted_rows"  # This model argument lists the positions whose output is used.


def transformer_stacks(model: nn.Module) -> list[list[nn.Module]]:
    """Return the lists of layers: an encoder, a decoder and a vision tower each have one."""
    lists = [list(module) for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [one for one in lists if one and isinstance(one[0], GradientCheckpointingLayer)]


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers of a Hugging Face decoder, under any head. Other modules have none."""
    if not (
        isinstance(model, PreTrainedModel) and (model.can_generate() or hasattr(model, "score"))
    ):
        return []
    return [layer for stack in transformer_stacks(model.get_decoder()) for layer in stack]


def body_of(model: Any) -> Any:
    """Return the model without its output head. Llama 4's `base_model` still has the head."""
    body = model.base_model
    while isinstance(body, GenerationMixin):
        body = body.language_model if hasattr(body, "language_model") else body.model
    return body


def set_attention(model: Any, name: str) -> None:
    """Set the attention implementation. A vision tower keeps its own."""
    config = model.config
    if not hasattr(config, "vision_config"):
        model.set_attn_implementation(name)
        return
    texts = [key for key in config.sub_configs if getattr(config, key) is config.get_text_config()]
    model.set_attn_implementation(dict.fromkeys(["", *texts], name))


def mlp_of(layer: nn.Module) -> nn.Module | None:
    """Return the layer's MLP if it treats tokens independently. An MoE router sees them all."""
    block = getattr(layer, "mlp", None)
    if not isinstance(block, nn.Module) or hasattr(block, "experts") or hasattr(block, "router"):
        return None
    return block if len(inspect.signature(type(block).forward).parameters) == 2 else None


def last_mlp(model: Any) -> nn.Module | None:
    stacks = transformer_stacks(model.get_decoder())
    return mlp_of(stacks[0][-1]) if len(stacks) == 1 else None


def skip_unwanted_rows(model: Any, is_on: bool) -> None:
    """Make the last layer run its MLP only at the `WANTED` positions, or undo that."""
    for hook in vars(model).pop("_skipping_hooks", ()):
        hook.remove()
    if is_on and (block := last_mlp(model)) is not None:
        skipper = _Skipper()
        vars(model)["_skipping_hooks"] = [
            body_of(model).register_forward_pre_hook(skipper.record, with_kwargs=True),
            block.register_forward_pre_hook(skipper.select),
            block.register_forward_hook(skipper.put_back),
        ]


class _Skipper:
    _rows: Tensor | None = None  # [wanted], kept for activation checkpointing's second pass

    def record(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
        self._rows = keywords.pop(WANTED, None)
        return arguments, keywords

    def select(self, _: nn.Module, arguments: tuple[Tensor]) -> Tensor | None:
        self._shape = arguments[0].shape  # [1, tokens, hidden]
        return None if self._rows is None else arguments[0].index_select(1, self._rows)

    def put_back(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self._rows is None:
            return output
        return output.new_zeros(self._shape).index_copy_(1, self._rows, output)


def checkpoint_activations(model: Any, tradeoffs: Tradeoffs) -> None:
    """Enable activation checkpointing. Install the kernels first, as the tiled MLP wraps them."""
    count, tiles = tradeoffs.checkpointed_layers, tradeoffs.feed_forward_tiles
    if not count:
        return
    if not hasattr(model, "gradient_checkpointing_enable"):
        raise UserError(
            "--gradient_checkpointing is for Hugging Face models\n"
            "Call torch.utils.checkpoint in your module's forward instead."
        )
    # transformers renamed the method in 5.23. Under either name it is not re-entrant.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    try:
        enable()
    except ValueError as error:
        raise UserError(f"{first_line(error)}\nLeave --gradient_checkpointing out.") from None
    if hasattr(model.config, "vision_config"):
        model.disable_input_require_grads()  # A frozen tower would get a backward pass.
        model.get_decoder().enable_input_require_grads()
    for stack in transformer_stacks(model):
        for layer in stack[count:]:
            vars(layer)["gradient_checkpointing"] = False
        if xla.device():
            for layer in stack[:count]:
                vars(layer)["_gradient_checkpointing_func"] = xla.checkpoint
            model.enable_input_require_grads()  # That kind is re-entrant.
            continue
        if tradeoffs.offloads_activations:
            for layer in stack[:count]:
                run = vars(layer)["_gradient_checkpointing_func"]
                vars(layer)["_gradient_checkpointing_func"] = partial(_with_inputs_on_host, run)
        if tiles > 1:
            for block in filter(None, map(mlp_of, stack[:count])):
                block.forward = partial(_tiled_mlp, block.forward, tiles)


def _with_inputs_on_host(checkpointed: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Run a checkpointed layer, whose inputs are all that it saves for the backward pass."""

    def offload(tensor: Tensor) -> tuple[Tensor, torch.device]:
        return tensor.to("cpu", non_blocking=True), tensor.device  # The copy is in pinned memory.

    def fetch(saved: tuple[Tensor, torch.device]) -> Tensor:
        return saved[0].to(saved[1], non_blocking=True)

    with torch.autograd.graph.saved_tensors_hooks(offload, fetch):
        return checkpointed(*arguments, **named)


def _tiled_mlp(forward: Callable[[Tensor], Tensor], count: int, states: Tensor) -> Tensor:
    # Split even a short row `count` ways: under ZeRO-3, all ranks must call a layer equally often.
    tiles = states.tensor_split(count, dim=-2) if torch.is_grad_enabled() else [states]
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in tiles], dim=-2)
