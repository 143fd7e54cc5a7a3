"""Loading a model's weights and readying it for training."""

import fnmatch
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import custom_object_save

from dstrain.config.options import RunConfig
from dstrain.data.chat import ChatTemplate
from dstrain.errors import UserError, first_line
from dstrain.messages import notice
from dstrain.models.source import ModelSource


def load_causal_lm(source: ModelSource, options: RunConfig, dtype: torch.dtype) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source.name,
        revision=source.commit,
        trust_remote_code=source.trust_remote_code,
        dtype=dtype,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        notice(
            f"{source.name} lacks {len(missing)} weight(s), such as {missing[0]}; they start random"
        )
    if (rows := source.vocabulary_size(options)) > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows)  # new rows start at the mean of the old
    if options.chat_template_path:
        _stop_where_turns_end(model, source.tokenizer)
    if model.config.get_text_config() is not model.config:
        _freeze_all_but_the_text_model(model)
    freeze(model, options.freeze)
    if options.gradient_checkpointing:
        _enable_gradient_checkpointing(model)
    return model


def _stop_where_turns_end(model: Any, tokenizer: Any) -> None:
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or [])
    model.generation_config.eos_token_id = [
        *dict.fromkeys([*ChatTemplate(tokenizer).stop_ids(), *stops])
    ]


def _freeze_all_but_the_text_model(model: Any) -> None:
    """Text gives a vision tower no gradient: DDP would wait for one, and ZeRO would decay it."""
    parts = (model.get_decoder(), model.get_output_embeddings())
    used = {parameter for part in parts for parameter in part.parameters()}
    for parameter in set(model.parameters()) - used:
        parameter.requires_grad_(False)


def freeze(model: torch.nn.Module, patterns: Sequence[str]) -> None:
    """A pattern matches a parameter's whole name, or that of a module that holds it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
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


def _enable_gradient_checkpointing(model: Any) -> None:
    # transformers renamed the method in 5.23. Under either name it is not re-entrant.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    try:
        enable()
    except ValueError as error:
        raise UserError(f"{first_line(error)}\nLeave --gradient_checkpointing out.") from None


def model_assets(model: Any, tokenizer: Any) -> dict[str, bytes]:
    """Every file that `from_pretrained` needs besides the weights."""
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if model.can_generate():
            # Not save_pretrained, which refuses settings that published models do have.
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        if model.is_remote_code():
            custom_object_save(model, folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
