"""Loading a model's weights and readying it for training."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from dstrain.checkpoint.adapter import ADAPTER_CONFIG, plain_name
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.models.assets import export_assets
from dstrain.models.dropout import disable_dropout
from dstrain.models.fresh import Gather, draw_weights
from dstrain.models.model_spec import ModelSpec
from dstrain.models.tokenizer import GREW


@dataclass(frozen=True)
class Loaded:
    model: Any
    assets: dict[str, bytes]  # every file that `from_pretrained` needs besides the weights
    new: set[str]  # the weights that are not as the model's files have them
    adapter: dict[str, Any] | None


class ModelLoader:
    def __init__(self, spec: ModelSpec, whole: Gather) -> None:
        self._spec, self._whole = spec, whole
        self._meta_model = spec.meta_model()  # made now, since ZeRO-3 would shard it while loading

    def __call__(self, dtype: torch.dtype) -> Loaded:
        source, options = self._spec.source, self._spec.options
        model, new = self._read(dtype)
        draw_weights(model, self._meta_model, new, options.seed, self._whole)
        new |= fit_vocabulary(model, self._spec)
        self._untie_head(model, dtype)
        if self._spec.classes and source.tokenizer.pad_token is None:
            source.tokenizer.pad_token_id = model.config.pad_token_id
        assets = export_assets(model, self._spec)
        freeze_all_but_the_text_model(model)
        _keep_every_layer(model)
        if options.disable_dropout:
            disable_dropout(model)
        adapter = None
        if options.use_peft or source.adapter:
            from dstrain.models import lora  # peft is slow to import

            names = dict(model.named_parameters(remove_duplicate=False))
            wrapped = lora.add_adapter(model, self._spec, new, self._whole)
            assets[ADAPTER_CONFIG] = lora.adapter_config(wrapped, source)
            # peft stores resized embeddings even where it does not train them.
            carried = {name for name in names if source.adapter and source.adapter.holds(name)}
            adapter = lora.describe_adapter(wrapped, carried)
            new |= carried | lora.rewritten_weights(wrapped)
            freeze_all_but_the_text_model(model)
            if options.disable_dropout and source.adapter:
                disable_dropout(model)
        freeze(model, options.freeze)
        return Loaded(model, assets, new, adapter)

    def _read(self, dtype: torch.dtype) -> tuple[Any, set[str]]:
        """The model, and the weights that its files lack."""
        spec, source = self._spec, self._spec.source
        common = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
        if source.from_scratch:
            model = spec.auto_class.from_config(spec.config(), **common)
            return model, set(dict(model.named_parameters(remove_duplicate=False)))
        head = self._last_layer() if spec.replaces_base_head else None
        if head:  # ZeRO-3's loader needs the first of these, and the plain loader the second
            common["key_mapping"] = {rf"^{re.escape(head)}\.": "replaced."}
            common["ignore_mismatched_sizes"] = True
        model, report = spec.auto_class.from_pretrained(
            source.base,
            config=spec.config(),
            revision=source.commit,
            output_loading_info=True,
            use_kernels=False,  # the hub's are not probed, and displace ours at every `train()`
            **common,
        )
        names = dict(model.named_parameters(remove_duplicate=False))
        read = {
            parameter for name, parameter in names.items() if name not in report["missing_keys"]
        }
        missing = {name for name, parameter in names.items() if parameter not in read}
        replaced = {name for name in names if name.rpartition(".")[0] == head}
        missing = self._read_dropped(model, missing - replaced) | replaced
        if lacking := {
            name for name in missing if not (source.adapter and source.adapter.holds(name))
        }:
            why = "has other classes, so it lacks" if spec.replaces_head else "lacks"
            notice(
                f"{source.name} {why} {len(lacking)} weight(s), such as {min(lacking)}; "
                "they start random"
            )
        return model, missing

    @torch.no_grad()
    def _read_dropped(self, model: Any, missing: set[str]) -> set[str]:
        """Read the missing weights that the files do hold, and return the rest.

        transformers' renaming of old keys garbles a few that are right already. Its plain loader
        then falls back to the key as it was, but its ZeRO-3 loader drops the tensor.
        """
        paths = self._spec.source.fetch_weights() if missing else []
        for path in (one for one in paths if one.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                found = missing.intersection(file.keys())
                for name in sorted(found):
                    with self._whole(parameter := model.get_parameter(name)):
                        parameter.copy_(file.get_tensor(name))
            missing = missing - found
        return missing

    def _untie_head(self, model: Any, dtype: torch.dtype) -> None:
        """transformers ties it all the same under ZeRO-3, and whenever the vocabulary grows."""
        head, source = model.get_output_embeddings(), self._spec.source
        is_tied = head is not None and head.weight is model.get_input_embeddings().weight
        if is_tied and (own := source.untied_head()) is not None:
            added = own.mean(0).expand(model.config.vocab_size - len(own), -1)
            head.weight = nn.Parameter(torch.cat([own, added]).to(head.weight.device, dtype))

    def _last_layer(self) -> str:
        modules = self._meta_model.named_modules()
        return [str(name) for name, module in modules if isinstance(module, nn.Linear)][-1]


def fit_vocabulary(model: Any, spec: ModelSpec) -> set[str]:
    """Return the weights with rows for new tokens, which start at the mean of the old."""
    source, options = spec.source, spec.options
    rows = source.vocabulary_size(options)
    if rows > model.config.get_text_config().vocab_size:
        torch.manual_seed(options.seed)
        model.resize_token_embeddings(rows, mean_resizing=model.device.type != "meta")
    elif not getattr(source.tokenizer, GREW, False):
        return set()
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    grown = {parameter for module in ends for parameter in module.parameters()}
    return {name for name, p in model.named_parameters(remove_duplicate=False) if p in grown}


def freeze_all_but_the_text_model(model: Any) -> None:
    """Text gives a vision tower no gradient: DDP would wait for one, and ZeRO would decay it."""
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    parts = filter(None, (model.get_decoder(), *heads))
    used = {parameter for part in parts for parameter in part.parameters()}
    for parameter in set(model.parameters()) - used:
        parameter.requires_grad_(False)


def _keep_every_layer(model: nn.Module) -> None:
    if dropping := [module for module in model.modules() if getattr(module, "layerdrop", 0)]:
        notice("LayerDrop is turned off: ranks that skipped different layers would hang")
        for module in dropping:
            vars(module)["layerdrop"] = 0.0


def freeze(model: torch.nn.Module, patterns: Sequence[str]) -> None:
    """A pattern matches a parameter's whole name, or that of a module that holds it."""
    named = model.named_parameters(remove_duplicate=False)
    parameters = {plain_name(name): parameter for name, parameter in named}
    for pattern in patterns:
        names = fnmatch.filter(parameters, pattern) + fnmatch.filter(parameters, f"{pattern}.*")
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter\n"
                f"Names look like {next(iter(parameters))}; * stands for any text."
            )
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train\nNarrow the patterns.")
