"""Axolotl and LLaMA-Factory name a chat template, where dstrain takes the model's or a file."""

from dstrain.config.dialects.translation import Translation

_BUILT_IN = ("chatml", "llama3")
# These belong to no model that brings them, so the model's own template cannot stand in.
_OF_NO_MODEL = (
    *("alpaca", "default", "empty", "fewshot", "vicuna", "metharme", "chatml_de", "llama2_zh"),
    *("jinja", "starchat", "xuanyuan", "aeva"),
)


def use_named_template(file: Translation, key: str, name: str) -> None:
    if name in _BUILT_IN or name.endswith(".jinja"):
        file.set(chat_template_path=name)
    elif name in _OF_NO_MODEL:
        file.refuse(key, f"dstrain has no {name}; put it in a Jinja file, and name that instead")
    elif (note := f"{key} {name}: the model's own chat template is used") not in file.notes:
        file.notes.append(note)
