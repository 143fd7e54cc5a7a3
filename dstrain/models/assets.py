"""The files that transformers writes for a model and its tokenizer, besides the weights."""

import tempfile
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from dstrain.models.model_spec import ModelSpec


def export_assets(model: Any, spec: ModelSpec) -> dict[str, bytes]:
    tokenizer = spec.source.tokenizer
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
