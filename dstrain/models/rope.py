"""RoPE scaling, which takes a model past the length that it was trained on."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dstrain.core.distributed.mesh import Axis
from dstrain.core.errors import UserError, first_line, suggest

_OF_THE_MODEL = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ORIGINAL = "original_max_position_embeddings"
# The keys that each kind takes, besides `factor` and those that describe the model.
_KEYS = {
    "yarn": (_ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
             "truncate"),
    "longrope": (_ORIGINAL, "attention_factor", "short_factor", "long_factor"),
    "llama3": (_ORIGINAL, "low_freq_factor", "high_freq_factor"),
}  # fmt: skip
_EXAMPLE = """Give it like --rope_scaling '{"rope_type": "yarn", "factor": 4}'."""


def with_scaled_rope(config: Any, asked: Mapping[str, Any], name: str) -> Any:
    """Return a copy of the config with these `rope_parameters`, and the length that they allow."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if not (everything := getattr(text, "rope_parameters", None)):
        raise UserError(f"{name} has no rotary embedding to scale\nLeave --rope_scaling out.")
    # Where kinds of layer differ, only those that see a whole example need to be scaled.
    own = everything.get("full_attention", everything)
    asked = {"rope_type" if key == "type" else key: value for key, value in asked.items()}
    kind, factor = _checked(asked)
    length = own.get(_ORIGINAL) if own.get("rope_type") == kind else None
    length = asked.get(_ORIGINAL) or length or text.max_position_embeddings
    kept = {key: own[key] for key in own.keys() & _OF_THE_MODEL}
    own.clear()
    own |= kept | ({_ORIGINAL: length} if kind in _KEYS else {}) | asked | {"factor": factor}
    if kind != "dynamic":  # That kind starts to scale at this very length.
        text.max_position_embeddings = round(length * factor)
    try:
        text.validate_rope()
        ROPE_INIT_FUNCTIONS[kind](text, layer_type=None if own is everything else "full_attention")
    except Exception as error:  # A missing or mistyped value can raise anything.
        problem = f"transformers refuses --rope_scaling for {name}: {first_line(error)}"
        raise UserError(f"{problem}\n{_EXAMPLE}") from None
    return config


def with_rope_of(config: Any, saved: Mapping[str, Any]) -> Any:
    """Return a copy of a base model's config, with the RoPE that an adapter was trained with."""
    config, saved = copy.deepcopy(config), saved.get("text_config", saved)
    if saved.get("rope_parameters"):
        names = saved.keys() & {"rope_parameters", "max_position_embeddings"}
        config.get_text_config().update({name: saved[name] for name in names})
    return config


def _checked(asked: Mapping[str, Any]) -> tuple[str, float]:
    kind, factor = str(asked.get("rope_type")), asked.get("factor")
    if kind not in ROPE_INIT_FUNCTIONS:
        problem = f"has the rope_type {kind}; {suggest(kind, ROPE_INIT_FUNCTIONS)}"
        raise UserError(f"--rope_scaling {problem}\n{_EXAMPLE}")
    known = ("rope_type", "factor", *_OF_THE_MODEL, *_KEYS.get(kind, ()))
    for key in asked.keys() - known:
        raise UserError(f"--rope_scaling: {kind} takes no {key}; {suggest(key, known)}")
    if not isinstance(factor, int | float) or not 1 <= factor < 2**20:
        raise UserError(f"--rope_scaling needs a factor of 1 or more\n{_EXAMPLE}")
    return kind, float(factor)


def scaling_factor_of_limit(config: Any) -> float:
    """Return by how much dynamic scaling lets an example exceed `max_position_embeddings`."""
    rope = _of_full_attention(config)
    return float(rope.get("factor", 1)) if rope.get("rope_type") == "dynamic" else 1


def length_threshold(config: Any) -> float:
    """Return the length past which one example changes its whole micro-batch's frequencies."""
    rope = _of_full_attention(config)
    if rope.get("rope_type") == "longrope":
        return float(rope.get(_ORIGINAL, config.max_position_embeddings))
    return config.max_position_embeddings if rope.get("rope_type") == "dynamic" else torch.inf


def scale_by_own_length(model: Any, sequence: Axis) -> None:
    """Make frequencies that depend on the length depend on only that of the present row.

    transformers keeps dynamic frequencies from a longer row, and sees only a shard of this one.
    """
    if length_threshold(model.config.get_text_config()) < torch.inf:
        for module in model.modules():
            if hasattr(module, "original_max_seq_len"):
                module.forward = partial(_rotary, module, sequence)


def _rotary(
    module: nn.Module, axis: Axis, x: Tensor, position_ids: Tensor, *more: Any, **named: Any
) -> Any:
    forward = partial(type(module).forward, module, x)
    forward(position_ids[..., :1] * 0, *more, **named)  # A short row resets the frequencies.
    last = position_ids.amax(-1, keepdim=True)
    if axis.size > 1:
        dist.all_reduce(last, dist.ReduceOp.MAX, axis.group)
    angles = forward(torch.cat([position_ids, last], dim=-1), *more, **named)
    return angles[:, :-1] if torch.is_tensor(angles) else tuple(one[:, :-1] for one in angles)


def _of_full_attention(config: Any) -> Mapping[str, Any]:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention") or rope
