"""Choosing the modules and the fused expert weights that a new LoRA adapter adapts."""

import functools
import inspect
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import peft
import torch
from peft.utils import transformers_weight_conversion as conversion
from torch import nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.adapter import KEY_PREFIX
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError, suggest
from dstrain.core.logs.messages import notice
from dstrain.core.tensors import full_shape
from dstrain.models.adapters import (
    PEFTS_DEFAULT,
    LoraTargets,
    is_plain_name,
    matches,
    whole_patterns,
)

# People pass these whatever the family, and peft skips those that the model lacks.
_USUAL_NAMES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
# The experts' linear layers had these names before transformers fused them.
_UNFUSED_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
# A router or a sparse attention's indexer picks top-k entries; the default leaves it as it is.
_SELECTS = re.compile(r"\.(router|indexer)(\.|$)")
# This matches `self.child.parameter`, unless only its type, device or shape is used.
_DIRECT_READ = re.compile(
    r"(?<!isinstance\()self\.(\w+)\.(\w+)\b(?!\.(?:dtype|device|shape|size)\b)"
)
# These families read a weight directly only in code that neither training nor serving reaches.
_READ_IN_UNUSED_CODE = ("bloom", "deberta")


def choose_targets(model: Any, options: RunConfig, in_full: Collection[str]) -> LoraTargets:
    """Resolve the options to full names. `in_full` names the modules that are trained in full."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if not is_within(name, in_full)
        if any(weight.requires_grad for weight in module.parameters())
    }
    words = whole_patterns(options.lora_target_modules)
    if is_default := words in ([], ["all-linear"]):
        names = [name for name in modules if _is_default_target(model, name)]
    else:
        words = _pefts_default(model) if words == [PEFTS_DEFAULT] else words
        names = _named_modules(model, modules, words, options)
    parameters = _named_parameters(model, modules, options)
    # A linear layer whose own weight is named is adapted through that weight.
    holders = {name.rpartition(".")[0] for name in parameters}
    targets = _as_peft_converts(model, [name for name in names if name not in holders], options)
    lost = _lost_on_loading(model, targets.target_modules)
    if lost and not is_default:
        notice(
            f"LoRA leaves out {len(lost)} layer(s), such as {min(lost)}: peft misreads their names "
            "when it loads an adapter, and would drop what they had learnt"
        )
    kept = [name for name in targets.target_modules if name not in lost]
    parameters = sorted({*targets.target_parameters, *parameters})
    targets = replace(targets, target_modules=kept, target_parameters=parameters)
    _check_targets(model, targets, options)
    return targets


def modules_named(model: Any, words: Sequence[str], flag: str) -> list[str]:
    """Return the modules that the words name. peft would silently skip a misspelt one."""
    names = _modules_with_weights(model)
    return [name for word in whole_patterns(words) for name in _matching(word, names, flag)]


def is_within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def fused_experts(model: nn.Module) -> list[str]:
    """Return the names of the parameters that hold one matrix for each expert."""
    named = model.named_parameters()
    return [name for name, weight in named if "expert" in name and len(full_shape(weight)) == 3]


def _pefts_default(model: Any) -> list[str]:
    known = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    if (family := model.config.model_type) not in known:
        raise UserError(f"peft has no default targets for {family}\nName --lora_target_modules.")
    return [known[family]] if isinstance(known[family], str) else list(known[family])


def _is_default_target(model: Any, name: str) -> bool:
    module, (parent, _, leaf) = model.get_submodule(name), name.rpartition(".")
    is_router = leaf == "gate" and hasattr(model.get_submodule(parent), "experts")
    return (
        isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not (is_router or _SELECTS.search(name))
        and _acts_as_linear(module)
        and not _is_read_directly(model, f"{name}.weight")
    )


def _named_modules(
    model: Any, modules: dict[str, nn.Module], words: Sequence[str], options: RunConfig
) -> list[str]:
    """Return full names, among them those of unfused experts that peft maps to fused weights."""
    flag, existing = "--lora_target_modules", _modules_with_weights(model)
    layers = [n for n, one in modules.items() if isinstance(one, nn.Linear | Conv1D | nn.Embedding)]
    unfused = _unfused_experts(model, modules, options)
    linear: list[str] = []
    experts: list[str] = []
    absent, needs_experts = [], False
    for word in words:
        known = [*existing, *unfused] if is_plain_name(word) else [*layers, *unfused]
        if word in _USUAL_NAMES and not any(matches(word, name) for name in known):
            absent.append(word)
            continue
        found = _matching(word, known, flag)
        linear += [name for name in found if name in modules]
        experts += [name for name in found if name in unfused]
        needs_experts |= all(name in unfused for name in found)
    if len(absent) == len(words):
        _matching(absent[0], existing, flag)  # This raises an error that suggests a name.
    if absent:
        notice(f"{flag}: the model has no {', '.join(absent)}{_left_out(model, layers, linear)}")
    if experts and not needs_experts and (why := _why_not_experts(experts, options)):
        notice(f"LoRA leaves the fused experts as they are, because peft {why}")
        experts = []
    return list(dict.fromkeys(linear + experts))


def _named_parameters(model: Any, modules: Collection[str], options: RunConfig) -> list[str]:
    matrices = [name for name, one in model.named_parameters() if len(full_shape(one)) in (2, 3)]
    return [
        name
        for word in whole_patterns(options.lora_target_parameters)
        for name in _matching(word, matrices, "--lora_target_parameters", kind="weight")
        if name.rpartition(".")[0] in modules
    ]


def _matching(word: str, names: Sequence[str], flag: str, kind: str = "module") -> list[str]:
    try:
        found = [name for name in names if matches(word, name)]
    except re.error as error:
        raise UserError(f"{flag}: {word} is not a regular expression: {error}\nFix it.") from None
    if found:
        return found
    if not is_plain_name(word):
        raise UserError(
            f"{flag}: the regular expression {word} matches no {kind}\n"
            f"It must match a whole name, such as {names[len(names) // 2]}."
        )
    endings = {".".join(name.split(".")[-1 - word.count(".") :]) for name in names}
    known = sorted(ending for ending in endings if ending and not ending.isdigit())
    raise UserError(f"{flag}: the model has no {kind} {word}; {suggest(word, known)}")


def _modules_with_weights(model: nn.Module) -> list[str]:
    named = model.named_modules()
    return [name for name, module in named if next(module.parameters(), None) is not None]


def _left_out(model: Any, layers: Sequence[str], chosen: Collection[str]) -> str:
    """Return a hint that lists what this family has instead of the usual names."""
    skipped = (name for name in layers if name not in chosen and _is_default_target(model, name))
    others = {name.rpartition(".")[2] for name in skipped}
    text = f". Its other linear layers are {', '.join(sorted(others))}" if others else ""
    if fused := sorted({".".join(name.split(".")[-2:]) for name in fused_experts(model)}):
        text += f". To adapt its experts, pass --lora_target_parameters {','.join(fused)}"
    return text


def _unfused_experts(model: Any, modules: Collection[str], options: RunConfig) -> list[str]:
    """Return the names from before the experts were fused, which peft still accepts for them."""
    holders = dict.fromkeys(name.rpartition(".")[0] for name in fused_experts(model))
    names = [f"{one}.{leaf}" for one in holders if one in modules for leaf in _UNFUSED_NAMES]
    unknown = _as_peft_converts(model, names, options).target_modules
    return [name for name in names if name not in unknown]


def _as_peft_converts(model: Any, names: Sequence[str], options: RunConfig) -> LoraTargets:
    """Convert as peft does: a fused gate_proj and up_proj become one target of twice the rank."""
    config = peft.LoraConfig(r=options.lora_r, lora_alpha=options.lora_alpha, target_modules=names)
    conversion.convert_peft_config_for_transformers(config, model, conversions=None)
    targets = sorted(config.target_modules), sorted(config.target_parameters or ())
    return LoraTargets(*targets, config.rank_pattern, config.alpha_pattern)


def _lost_on_loading(model: Any, names: Sequence[str]) -> set[str]:
    """Return the layers whose keys peft garbles by renaming them on loading, as in Laguna."""
    keys = {f"{KEY_PREFIX}{name}.lora_A.weight": name for name in names}
    loaded = conversion.convert_peft_adapter_state_dict_for_transformers(
        model, peft.LoraConfig(), dict.fromkeys(keys, torch.empty(0))
    )
    return {name for key, name in keys.items() if key not in loaded}


def _why_not_experts(names: Collection[str], options: RunConfig) -> str | None:
    if flag := _unsupported_on_parameters(options):
        return f"cannot use {flag} on them"
    leaves = {name.rpartition(".")[2] for name in names}
    if ("gate_proj" in leaves) != ("up_proj" in leaves):
        return "adapts their gate_proj and up_proj only together"
    return None


def _unsupported_on_parameters(options: RunConfig) -> str | None:
    return "--lora_dropout" if options.lora_dropout else "--use_dora" if options.use_dora else None


def _check_targets(model: Any, targets: LoraTargets, options: RunConfig) -> None:
    parameters = targets.target_parameters
    if parameters and (flag := _unsupported_on_parameters(options)):
        raise UserError(
            f"peft cannot use {flag} on a fused weight, such as {parameters[0]}\n"
            f"Leave {flag} out, or adapt only linear layers."
        )
    if not targets.target_modules and not parameters:
        raise UserError("no module is left for LoRA to adapt\nFix --lora_target_modules.")
    for name in (*(f"{name}.weight" for name in targets.target_modules), *parameters):
        _check_adapter_would_run(model, name, is_parameter=name in parameters)


def _check_adapter_would_run(model: Any, weight: str, is_parameter: bool) -> None:
    name = weight.rpartition(".")[0]
    module = model.get_submodule(name)
    if not (is_parameter or isinstance(module, nn.Linear)):
        return
    if _is_read_directly(model, weight):
        raise UserError(
            f"LoRA cannot adapt {name}: the model reads its weight directly, and would bypass the "
            "adapter\nLeave it out, or train it in full with --lora_modules_to_save."
        )
    if not (is_parameter or _acts_as_linear(module)):
        raise UserError(
            f"LoRA cannot adapt {name}: a {type(module).__name__} is not a plain linear layer\n"
            f"Leave it out, or pass --lora_target_parameters {'.'.join(weight.split('.')[-2:])}."
        )


def _acts_as_linear(module: Any) -> bool:
    """Check the output, since a router may subclass nn.Linear and return scores and choices."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    named = module.named_parameters()
    weights = {name: torch.empty(full_shape(weight), device="meta") for name, weight in named}
    states = torch.empty(3, module.in_features, device="meta")
    try:
        output = torch.func.functional_call(module, weights, states)
    except Exception:  # It takes other arguments or other shapes.
        return False
    return torch.is_tensor(output) and output.shape == (3, module.out_features)


def _is_read_directly(model: Any, weight: str) -> bool:
    """Return whether a module's parent uses its weight directly, as a Mamba mixer's kernels do.

    The source is read rather than run, since which branch runs depends on the device and on the
    installed kernels, and the targets must not.
    """
    *parent, child, leaf = weight.split(".")
    if model.config.model_type in _READ_IN_UNUSED_CODE:
        return False
    kind: type = type(model.get_submodule(".".join(parent)))
    return (child, leaf) in _direct_reads(kind)


@functools.cache
def _direct_reads(kind: type) -> set[tuple[str, str]]:
    reads = set()
    for base in kind.__mro__:
        if "forward" in vars(base) and base is not nn.Module:
            for name, method in vars(base).items():
                if inspect.isfunction(method) and "init" not in name and "tie_" not in name:
                    reads.update(_DIRECT_READ.findall(inspect.getsource(method)))
    return reads
