"""Writes the model card, a README.md that says what an exported model was made from, and how.

The card may be published, so it shows only the last component of any path or URL.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from dstrain.config.options import RunConfig, options_in
from dstrain.config.quantisation import Quantisation
from dstrain.config.source_entry import path_of
from dstrain.config.values import is_template
from dstrain.core.files import fingerprint
from dstrain.core.logs.messages import one_line
from dstrain.core.logs.redaction import redacted

CARD = "README.md"
_SEAL = "\n<!-- Written by dstrain, which leaves this file alone once it is edited: {} -->\n"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|te?xt|md|parquet|arrow|jinja|gz|zst)", re.I)
_PATH_OPTIONS = (
    *("model_name_or_path", "dataset", "ref_model", "load_weights_from"),
    *("tokenizer_name_or_path", "chat_template_path"),
)
_ALWAYS_SHOWN = ("global_batch_size", "optim", "learning_rate", "lr_scheduler_type", "seed")


def model_card(
    run: Mapping[str, Any], step: int, is_adapter: bool, config: Mapping[str, Any] | None = None
) -> str:
    """Return the card's text, given a checkpoint's `run` and the model's config.json."""
    options, total = redacted(run["options"]), run["total_steps"]
    base, data = options.get("model_name_or_path"), _sources(options.get("dataset"))
    start = "the config of " if options.get("from_scratch") else ""
    kind = _auto_class(config or {})
    what = "A LoRA adapter" if is_adapter else "A model" if base else "A PyTorch module"
    facts = {
        "Base": base and f"{start}{_code(_public(base))}",
        "Data": ", ".join(_code(_public(source)) for source in data),
        "Data fingerprint": _code(run["data_fingerprint"]),
        "Steps": f"{step}" if step == total else f"{step} of {total}",
        "Precision": run["precision"],
    }
    parts = [
        f"---\n{yaml.safe_dump(_metadata(run, kind, is_adapter), sort_keys=False)}---",
        f"# {what} trained with dstrain",
        "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items() if fact),
        "## Use",
        f"```python\n{_usage(options, kind, is_adapter, config or {})}\n```",
        "## Options",
        "Those that decide what was learnt and are not listed had their defaults.",
        "\n".join(["| Option | Value |", "|---|---|", *_option_rows(options)]),
    ]
    text = "\n\n".join(parts) + "\n"
    return text + _SEAL.format(fingerprint(text))


def is_written_by_hand(file: Path) -> bool:
    """Return whether the file exists and is anything but an unedited dstrain model card."""
    if not file.is_file():
        return file.exists()
    content = file.read_text("utf-8-sig", errors="replace")
    text = content.rpartition(_SEAL.partition("{")[0])[0]
    return content != text + _SEAL.format(fingerprint(text))


def _auto_class(config: Mapping[str, Any]) -> str:
    """Return the ending of the `AutoModelFor...` class that loads the model."""
    architecture = "".join(config.get("architectures") or ())
    if architecture.endswith("ForSequenceClassification"):
        return "SequenceClassification"
    if config.get("is_encoder_decoder"):
        return "Seq2SeqLM"
    is_multimodal = "vision_config" in config and not architecture.endswith("ForCausalLM")
    return "ImageTextToText" if is_multimodal else "CausalLM"


def _metadata(run: Mapping[str, Any], kind: str, is_adapter: bool) -> dict[str, Any]:
    options = redacted(run["options"])
    base = options.get("model_name_or_path")
    pipeline = "text-classification" if kind == "SequenceClassification" else "text-generation"
    is_derived = base and _is_on_hub(base) and not options.get("from_scratch")
    sources = _sources(options.get("dataset"))
    fields = {
        "library_name": ("peft" if is_adapter else "transformers") if base else None,
        "pipeline_tag": pipeline if base else None,
        "base_model": base if is_derived else None,
        "datasets": [name for name in sources if "/" in name and _is_on_hub(name)],
        "tags": ["dstrain", *(["lora"] if is_adapter else []), *run.get("tags", ())],
    }
    return {name: value for name, value in fields.items() if value}


def _usage(
    options: Mapping[str, Any], kind: str, is_adapter: bool, config: Mapping[str, Any]
) -> str:
    if not options.get("model_name_or_path"):
        return (
            "from safetensors.torch import load_file\n\n"
            'model.load_state_dict(load_file("model.safetensors"))'
        )
    head = "import transformers\n\n# `name` is this folder, or its name on the hub."
    if is_adapter:
        lines = _adapter_usage(kind, config, _quantisation_lines(options))
        if options.get("rope_scaling"):
            lines += ["# peft ignores the RoPE scaling that it was trained with: merge it first."]
        return "\n".join(["import peft", head, *lines])
    return f"{head}\nmodel = transformers.AutoModelFor{kind}.from_pretrained(name)"


def _quantisation_lines(options: Mapping[str, Any]) -> list[str]:
    names = options.keys() & options_in("Quantisation")
    if not (
        scheme := Quantisation.of_options(RunConfig(**{name: options[name] for name in names}))
    ):
        return []
    return [
        "# The adapter was trained on a base that was quantised like this.",
        "quantised = transformers.BitsAndBytesConfig(",
        *(f"    {key}={value!r}," for key, value in scheme.as_config().items()),
        ")",
    ]


def _adapter_usage(kind: str, config: Mapping[str, Any], quantising: list[str]) -> list[str]:
    more = ", quantization_config=quantised" if quantising else ""
    if kind == "SequenceClassification":
        return [
            *quantising,
            "model = peft.AutoPeftModelForSequenceClassification.from_pretrained(",
            f"    name, num_labels={len(config.get('id2label', range(2)))}, "
            f"pad_token_id={config.get('pad_token_id')}, ignore_mismatched_sizes=True{more}",
            ")",
        ]
    lines = [f"model = peft.AutoPeftModelFor{kind}.from_pretrained(name{more})"]
    if kind == "ImageTextToText":  # peft would load the text model alone, under other names
        lines = [
            "adapter = peft.PeftConfig.from_pretrained(name)",
            "base = transformers.AutoModelForImageTextToText.from_pretrained(",
            f"    adapter.base_model_name_or_path, revision=adapter.revision{more}",
            ")",
            "tokenizer = transformers.AutoTokenizer.from_pretrained(name)",
            "if len(tokenizer) > base.get_input_embeddings().num_embeddings:",
            "    base.resize_token_embeddings(len(tokenizer))",
            "model = peft.PeftModel.from_pretrained(base, name)",
        ]
    return [
        *quantising,
        *lines,
        "# peft reads the base model's stop tokens, and these are the ones that were trained.",
        "model.generation_config = transformers.GenerationConfig.from_pretrained(name)",
    ]


def _option_rows(options: Mapping[str, Any]) -> list[str]:
    defaults, rows = RunConfig().as_json(), []
    for name, value in options.items():
        if name in _ALWAYS_SHOWN or value != defaults.get(name):
            shown = ",".join(map(_public, _sources(value))) if name in _PATH_OPTIONS else value
            text = shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)
            rows.append("| `{}` | {} |".format(name, _code(text).replace("|", "\\|")))
    return rows


def _sources(given: Any) -> list[str]:
    several = given.values() if isinstance(given, dict) else given
    return [given] if isinstance(given, str) else [str(path_of(one)) for one in several or ()]


def _is_on_hub(name: str) -> bool:
    is_repo_id = _HUB_NAME.fullmatch(name) and not _FILE_NAME.fullmatch(name)
    return bool(is_repo_id) and not Path(name).exists()


def _public(location: str) -> str:
    """Return a path or URL without its folders and credentials, which may be private."""
    if is_template(location):
        return "a template in the run's options"
    if "://" in location:
        location = re.split("[?#]", location)[0].rpartition("@")[2]
    return location if _is_on_hub(location) else PurePosixPath(location).name or location


def _code(text: str) -> str:
    """Return the text as a Markdown code span, so that no markup in it is rendered."""
    text = one_line(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
