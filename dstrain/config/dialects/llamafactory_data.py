"""LLaMA-Factory names its data sets, and describes each in a dataset_info.json."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Json

from dstrain.config.dialects.table import Table, no_effect, refused, ruled
from dstrain.config.dialects.training_arguments import LOADING
from dstrain.config.dialects.translation import Translation
from dstrain.core.errors import suggest
from dstrain.core.files import read_config_text

ENTRY: Table = {
    **ruled("file_name hf_hub_url subset split folder", "where the entry's rows are"),
    **ruled("formatting ranking columns", "the entry's `columns`"),
    **ruled("tags", "the entry's `message_keys` and `roles`"),
    **ruled("num_samples", "the entry's `max_samples`"),
    **no_effect(LOADING, "file_sha1 ms_hub_url om_hub_url"),
    **refused("dstrain runs no loading script; save the rows as a file", "script_url"),
    **refused("download the file, and give it as file_name", "cloud_file_name"),
}
_COLUMNS: Table = {
    **ruled("prompt query response history messages system tools images", ""),
    **ruled("chosen rejected kto_tag", ""),
    **refused("dstrain trains on text and images, not on video or audio", "videos audios"),
}
_KEYS = {"role": ("role_tag", "from"), "content": ("content_tag", "value")}
_ROLES = {"user": "user_tag", "assistant": "assistant_tag", "system": "system_tag"}
_ROLES |= {"tool": "observation_tag", "function_call": "function_tag"}
_IMAGE_OPTIONS = ("image_max_pixels", "freeze_vision_tower", "freeze_projector")


def data(file: Translation) -> None:
    has_images = False
    if str(file.get("dataset_dir")).startswith("REMOTE:") and file.get("dataset"):
        file.refuse("dataset_dir", "download that repository, and give its folder instead")
        return
    for option in ("dataset", "eval_dataset"):
        given = file.get(option, ())
        if not isinstance(given, str | list | tuple):
            file.set(**{option: given})
            continue
        sources = [_source(file, option, name) for name in file.words(option, given)]
        file.set(**{option: sources or None})
        has_images |= any("images" in one.get("columns", ()) for one in sources)
        if any(one.keys() == {"path"} for one in sources):  # Such rows may have images or not.
            has_images |= "image_max_pixels" in file.written
    if not has_images:
        file.drop(*_IMAGE_OPTIONS)
    if (saved := file.get("tokenized_path")) and Path(saved).is_dir():
        file.set(dataset=saved)
    if file.get("mix_strategy", "concat") != "concat":
        if not file.is_on("streaming"):
            file.refuse("mix_strategy", "give --dataset_weights, which keeps an epoch's length")
        equal = [1] * len(file.options.get("dataset", ()))
        file.set(dataset_weights=file.get("interleave_probs", equal))


def _source(file: Translation, key: str, name: str) -> dict[str, Any]:
    info = file.find(str(Path(file.get("dataset_dir", "data"), "dataset_info.json")))
    if file.get("dataset_dir") == "ONLINE":
        described: Any = {name: {"hf_hub_url": name}}
    else:
        text = read_config_text(info) if info.exists() else "{}"
        described = file.checked(str(info), text, Json[dict[str, Any]], {})
    if name in described:
        return _entry(file, name, described[name], info.parent)
    if not (os.path.exists(name) or "/" in name or "." in name):  # noqa: PTH110
        fix = suggest(name, described) if described else "run where it is, or set dataset_dir"
        file.refuse(key, f"{name} is not in {info}; {fix}")
    return {"path": name}


def _entry(file: Translation, name: str, written: Any, folder: Path) -> dict[str, Any]:
    entry = file.section(name, written, ENTRY)
    columns = file.section(f"{name}.columns", entry.get("columns"), _COLUMNS)
    if "hf_hub_url" in entry:
        source = {"path": entry["hf_hub_url"], "split": entry.get("split", "train")}
        source |= {"config": entry.get("subset"), "data_dir": entry.get("folder")}
    else:
        source = {"path": str(folder / entry.get("file_name", ""))}
        if "file_name" not in entry:
            file.refuse(name, "it needs a file_name or an hf_hub_url")
    if "images" in columns:
        source["image_folder"] = file.get("media_dir", str(folder))
    source["max_samples"] = entry.get("num_samples")
    if file.get("stage") == "pt":
        return source | {"columns": {"text": columns.get("prompt", "instruction")}}

    kept = ("system", "tools", "images", "history", "chosen", "rejected", "kto_tag")
    read = {column: columns[column] for column in kept if column in columns}
    if entry.get("formatting", "alpaca") != "alpaca":
        read["prompt" if "chosen" in read else "messages"] = columns.get(
            "messages", "conversations"
        )
        return source | {"columns": read} | _tags(file, name, entry)
    read["instruction"] = _instruction(columns)
    if "chosen" not in read:
        read["output"] = columns.get("response", "output")
    return source | {"columns": read}


def _instruction(columns: Mapping[str, Any]) -> str:
    """Return a template that joins the prompt and the query with one newline."""
    prompt = json.dumps(columns.get("prompt", "instruction"), ensure_ascii=False)
    query = json.dumps(columns.get("query", "input"), ensure_ascii=False)
    return f'{{{{ [row[{prompt}] | string, row[{query}]] | select | join("\\n") }}}}'


def _tags(file: Translation, name: str, entry: Mapping[str, Any]) -> dict[str, Any]:
    tags = file.section(f"{name}.tags", entry.get("tags"), ruled("*_tag", ""))
    keys = {usual: tags.get(tag, default) for usual, (tag, default) in _KEYS.items()}
    return {
        "message_keys": {u: own for u, own in keys.items() if own not in (u, _KEYS[u][1])},
        "roles": {
            usual: tags[tag] for usual, tag in _ROLES.items() if tags.get(tag, usual) != usual
        },
    }
