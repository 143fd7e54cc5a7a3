"""Axolotl's data set entries: where the rows are, and the `type` that says how to read them."""

import json
import string
from collections.abc import Callable, Mapping
from typing import Any

from dstrain.config.dialects.table import Table, no_effect, refused, ruled
from dstrain.config.dialects.templates import use_named_template
from dstrain.config.dialects.training_arguments import LOADING
from dstrain.config.dialects.translation import Translation

ENTRY: Table = {
    **ruled("path name split revision data_files ds_type", "where the entry's rows are"),
    **ruled("type", "the entry's `columns`, or `--alpaca_prompt`"),
    **ruled("field field_* text_column", "the entry's `columns`"),
    **ruled("message_property_mappings message_field_*", "the entry's `message_keys`"),
    **ruled("roles", "the entry's `roles`"),
    **ruled("roles_to_train", "`--train_on`, for the assistant alone or for every role"),
    **ruled("chat_template chat_template_jinja", "`--chat_template_path`, if all entries agree"),
    **no_effect(
        LOADING, "trust_remote_code preprocess_shards template_thinking_key split_thinking"
    ),
    **refused("give a slice as the split, such as train[:10%]", "shards shards_idx skip"),
    **refused("give `--dataset_weights`", weight=1),
    **refused("dstrain trains the stop token of every trained turn", train_on_eos="turn"),
    **refused("dstrain trains the stop token of every trained turn", train_on_eot="turn"),
    **refused("dstrain has no process rewards", "step_separator train_on_last_step_only"),
    **refused("remove the system messages from the rows", "drop_system_message"),
    **refused("a turn is trained whole or not at all", "message_field_training_detail"),
}
_CUSTOM: Table = ruled("system_prompt *format field_*", "")
_Entry = Mapping[str, Any]
_Columns = dict[str, str]
_BESIDE_MESSAGES = {name: name for name in ("images", "chat_template_kwargs")}
# The types of pairs and judged replies in a fixed template differ in the column of the prompt.
_PROMPTS = {"ultra": "prompt", "prompt_pairs": "prompt", "default": "prompt"}
_PROMPTS |= {"intel": "question", "icr": "input", "argilla": "instruction", "argilla_chat": ""}


def data(file: Translation) -> None:
    use_template(file, file.written)
    streamed = file.get("pretraining_dataset")
    if streamed:
        file.set(streaming=True)
    training = (
        [{"path": streamed}] if isinstance(streamed, str) else streamed or file.get("datasets")
    )
    for option, key, entries in (
        ("dataset", "datasets", training),
        ("eval_dataset", "test_datasets", file.get("test_datasets")),
    ):
        listed: list[Any] = file.checked(key, entries or [], list[Any], [])
        sources = [one for entry in listed for one in _sources(file, key, entry)]
        file.set(**{option: sources or None})
    modes = {"drop": "drop", "truncate": "keep_start"}
    file.set(truncation_mode=file.choice("excess_length_strategy", modes, "drop"))
    if file.task == "causal_lm" and file.is_on("train_on_inputs"):
        file.set(train_on="all")
    if file.is_on("curriculum_sampling"):
        file.set(shuffle=False)


def use_template(file: Translation, keys: _Entry) -> None:
    before, name = file.options.get("chat_template_path"), str(keys.get("chat_template", ""))
    if inline := keys.get("chat_template_jinja"):
        file.set(chat_template_path=inline)
    elif name and not name.startswith("tokenizer_default"):
        use_named_template(file, "chat_template", name)
    if before not in (None, file.options.get("chat_template_path")):
        file.refuse("chat_template", "the entries ask for different templates, and a run has one")


def _sources(file: Translation, key: str, written: Any) -> list[dict[str, Any]]:
    entry = file.section(key, written, ENTRY)
    use_template(file, entry)
    source = {
        "path": entry.get("path"),
        "config": entry.get("name"),
        "split": entry.get("split", None if key == "datasets" else "train"),
        "revision": entry.get("revision"),
        "columns": _columns(file, f"{key}.type", entry),
        **_messages(file, key, entry),
    }
    files = file.words(f"{key}.data_files", entry.get("data_files", ()))
    is_local = (
        entry.get("path") in ("json", "csv", "parquet", "text", "arrow") or "ds_type" in entry
    )
    if files and is_local:
        return [source | {"path": one} for one in files]
    return [source | {"data_files": list(files) or None}]


def _messages(file: Translation, key: str, entry: _Entry) -> dict[str, Any]:
    place, named = f"{key}.message_property_mappings", entry.get("message_property_mappings", {})
    keys: _Columns = file.checked(place, named, _Columns, {})
    older = {"role": "message_field_role", "content": "message_field_content"}
    older |= {"train": "message_field_training", "reasoning_content": "field_thinking"}
    keys |= {usual: entry[name] for usual, name in older.items() if name in entry}
    trained = set(file.words(key, entry.get("roles_to_train", "assistant")))
    if trained >= {"user", "assistant"}:
        file.set(train_on="all")
    elif not trained <= {"assistant", "gpt", "model"}:
        file.refuse(f"{key}.roles_to_train", "dstrain trains the assistant's turns, or all")
    roles: dict[str, Any] = file.checked(f"{key}.roles", entry.get("roles", {}), dict[str, Any], {})
    return {
        "message_keys": {usual: own for usual, own in keys.items() if usual != own},
        "roles": {usual: own for usual, own in roles.items() if own not in (usual, [usual])},
    }


def _columns(file: Translation, key: str, entry: _Entry) -> _Columns:
    kind = entry.get("type")
    if isinstance(kind, dict):
        return _custom(file, file.section(key, kind, _CUSTOM))
    kind = str(kind or "").lower()
    family, _, variant = kind.partition(".")
    if family in ("chatml", "llama3") and variant in _PROMPTS and file.task != "causal_lm":
        use_template(file, {"chat_template": family})
        return _in_fixed_template(file, _PROMPTS[variant])
    if read := TYPES.get(kind or "pretrain" * bool(file.get("pretraining_dataset"))):
        return read(file, entry)
    file.refuse(key, f"dstrain has no {kind}; write it as a mapping of fields and formats")
    return {}


def _alpaca(file: Translation, _: _Entry) -> _Columns:
    file.set(alpaca_prompt=True)
    return {name: name for name in ("instruction", "input", "output")}


def _text(_: Translation, entry: _Entry) -> _Columns:
    return {"text": entry.get("field") or entry.get("text_column") or "text"}


def _conversation(_: Translation, entry: _Entry) -> _Columns:
    named = {name: entry.get(f"field_{name}", name) for name in ("messages", "tools")}
    return named | _BESIDE_MESSAGES


def _pair_of_answers(file: Translation, entry: _Entry) -> _Columns:
    file.set(wrap_in_chat_template=True)
    answers = {name: entry.get(f"field_{name}", name) for name in ("chosen", "rejected")}
    return {"prompt": entry.get("field_messages", "messages"), **answers, "images": "images"}


def _pair_of_conversations(_: Translation, entry: _Entry) -> _Columns:
    return {name: entry.get(f"field_{name}", name) for name in ("chosen", "rejected")}


def _in_fixed_template(file: Translation, prompt: str) -> _Columns:
    file.set(wrap_in_chat_template=True)
    answers = ("completion", "label") if file.task == "kto" else ("chosen", "rejected")
    columns = {name: name for name in (*answers, "system")}
    if prompt == "instruction" and file.task != "kto":
        columns |= {name: f"{name}_response" for name in answers}
    if prompt:
        return {"prompt": prompt} | columns
    return {"messages": "completion", "label": "label"} if file.task == "kto" else columns


TYPES: dict[str, Callable[[Translation, _Entry], _Columns]] = {
    "": lambda _, __: {},  # The rows are tokenised already, or have TRL's columns.
    "alpaca": _alpaca,
    "completion": _text,
    "pretrain": _text,
    "chat_template": _conversation,
    "chat_template.default": _pair_of_answers,
    "chat_template.argilla": _pair_of_conversations,
    "chat_template.argilla_chat": _pair_of_conversations,
    "bradley_terry.chat_template": lambda file, _: _in_fixed_template(file, "input"),
}


def _custom(file: Translation, kind: _Entry) -> _Columns:
    """Translate a `type` that is a mapping of field names and of Python format strings."""

    def column(name: str) -> str:
        return str(kind.get(f"field_{name}", name))

    def template(key: str, default: str) -> str:
        try:
            parts = list(string.Formatter().parse(str(kind.get(key) or default)))
        except ValueError as error:
            file.refuse(f"type.{key}", f"it is not a format string: {error}")
            return ""
        text = [repr_ for literal, name, *_ in parts for repr_ in (_quoted(literal), cell(name))]
        return " ~ ".join(filter(None, text))

    def cell(name: str | None) -> str | None:
        fallback = _quoted(kind.get("system_prompt", "")) or '""'
        found = name and f"row[{_quoted(column(name))}]"
        return f"({found} or {fallback})" if name == "system" else found

    if file.task != "causal_lm":
        names = ("prompt", "completion") if file.task == "kto" else ("prompt", "chosen", "rejected")
        columns = {
            name: "{{ " + template(f"{name}_format", f"{{{name}}}") + " }}" for name in names
        }
        return columns | ({"label": column("label")} if file.task == "kto" else {})
    asked = template("format", "{instruction} {input} ")
    asked += f" if {cell('input')} else {template('no_input_format', '{instruction} ')}"
    system = f"{template('system_format', '{system}')} if {cell('system')} else ''"
    return {"prompt": f"{{{{ {system} }}}}{{{{ {asked} }}}}", "completion": column("output")}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
