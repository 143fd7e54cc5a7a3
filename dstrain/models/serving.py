"""Making an export's files tell every program where a reply stops, and which tokens to hide.

Only the exported files change. The run keeps its tokenizer, whose EOS ends plain text and string
pairs, and whose fingerprint a resumed run must match.
"""

import copy
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from dstrain.data.chat import ChatTemplate, probes
from dstrain.data.chat.renderer import Renderer
from dstrain.data.examples import IGNORED, Example
from dstrain.models.model_spec import ModelSpec
from dstrain.models.tokenizer import VISIBLE

_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)
_EVERY_ROLE = (
    [probes.ASKING, probes.ANSWERING, probes.ASKING_AGAIN],
    [probes.ASKING | {"role": "system"}, probes.ASKING],
    [probes.ASKING, probes.ANSWERING, probes.RETURNING],
)


def ready_to_serve(
    own: Mapping[str, bytes],
    source_files: Mapping[str, bytes],
    spec: ModelSpec,
    sample: Sequence[Example],
) -> dict[str, bytes]:
    """Return all the files of an export but its weights.

    `own` are those that transformers wrote for the model and its tokenizer, and they replace the
    source's. `sample` has some of the examples that a language model is trained on.
    """
    tokenizer, options = spec.source.tokenizer, spec.options
    files = {**source_files, **own}
    eos, markers = tokenizer.eos_token, set()
    if sample:
        stops = _stop_ids(tokenizer, sample)
        _write_stops(files, stops, spec)
        eos = tokenizer.convert_ids_to_tokens(stops[0]) if stops else eos
        markers = _markers(tokenizer, options.added_tokens, stops, sample)
    _write_tokenizer(files, tokenizer, eos, markers)
    is_rewritten = eos != tokenizer.eos_token and _keep_eos_of_templates(files, tokenizer.eos_token)
    is_replaced = options.chat_template_path or tokenizer.name_or_path != spec.source.base
    is_several = isinstance(tokenizer.chat_template, dict)  # A processor refuses to mix these.
    if tokenizer.chat_template and (is_rewritten or is_replaced or is_several):
        _drop_other_templates(files, own)
    if options.chat_template_path or options.added_tokens or options.special_tokens:
        files.pop("tekken.json", None)  # Its readers take neither a template nor added tokens.
    if (processor := spec.source.processor) and options.image_max_pixels:
        _write_image_settings(files, processor.changed_settings)
    return files


def _write_image_settings(files: dict[str, bytes], settings: Mapping[str, Any]) -> None:
    """Make a server scale images as training did."""
    for name in ("preprocessor_config.json", "processor_config.json"):
        with _edited(files, name) as config:
            own = config if name.startswith("pre") else config.get("image_processor", {})
            own.update(settings)
            for older in ("min_pixels", "max_pixels") * ("size" in settings):  # They would win.
                own.pop(older, None)


def _stop_ids(tokenizer: Any, sample: Sequence[Example]) -> list[int]:
    """Return the tokens that end a reply, first the one that most of the sample ends in."""
    eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not tokenizer.chat_template:
        return eos
    stops = ChatTemplate(tokenizer).stop_ids()
    targets = [set(example.labels.tolist()) for example in sample]
    turn_ends = set(stops) - set(eos)
    chats = sum(not turn_ends.isdisjoint(one) for one in targets)
    texts = sum(turn_ends.isdisjoint(one) and not one.isdisjoint(eos) for one in targets)
    return list(dict.fromkeys([*stops, *eos] if chats and chats >= texts else [*eos, *stops]))


def _write_stops(files: dict[str, bytes], stops: list[int], spec: ModelSpec) -> None:
    """Put `stops` before the source's own in both configs."""
    too_early = _ids_after_reasoning(spec.source.tokenizer) - set(stops[:1])

    def extend(settings: dict[str, Any], first: list[int]) -> list[int]:
        own = settings.get("eos_token_id")
        own = [own] if isinstance(own, int) else own or []
        ids = [token for token in dict.fromkeys([*first, *own]) if token not in too_early]
        if ids != own:
            settings["eos_token_id"] = ids if len(ids) > 1 else ids[0]
        return ids

    if not stops:
        return
    with _edited(files, "generation_config.json") as generation:
        stops = extend(generation, stops)
    full = spec.source.config
    with _edited(files, "config.json") as config:
        parts, text = [(config, full)], full.get_text_config()
        for key in full.sub_configs:
            if getattr(full, key, None) is text and key in config:
                parts.append((config[key], text))
        for settings, parsed in parts:
            ids = extend(settings, stops)
            try:
                copy.copy(parsed).eos_token_id = ids
            except StrictDataclassError:  # This family's config takes only one token.
                settings["eos_token_id"] = ids[0]


def _ids_after_reasoning(tokenizer: Any) -> set[int]:
    """Return the tokens between a reply's reasoning and its answer, where it must not stop."""
    text = Renderer(tokenizer).probe([probes.ASKING, probes.ANSWERING | probes.THINKING])
    between = text.partition(probes.THOUGHT)[2].rpartition(probes.ANSWER)[0]
    return set(tokenizer.encode(between, add_special_tokens=False))


def _markers(
    tokenizer: Any, added: Collection[str], stops: Sequence[int], sample: Sequence[Example]
) -> set[str]:
    """Return the tokens that only frame turns. Servers hide special tokens from their users."""
    render = Renderer(tokenizer)
    frame = "".join(render.probe(messages, as_prompt=True) for messages in _EVERY_ROLE)
    replies = [example.labels for example in sample if (example.labels[1:] == IGNORED).any()]
    in_replies = {token for labels in replies for token in labels.tolist()}
    markers = {
        token
        for token in added
        if token in frame and not _REASONING_TAG.search(token)
        if tokenizer.convert_tokens_to_ids(token) not in in_replies
    }
    return markers | set(tokenizer.convert_ids_to_tokens(stops))


def _write_tokenizer(
    files: dict[str, bytes], tokenizer: Any, eos: str | None, markers: Collection[str]
) -> None:
    added = {id_: token.__getstate__() for id_, token in tokenizer.added_tokens_decoder.items()}
    wanted = dict.fromkeys(getattr(tokenizer, VISIBLE, ()), False) | dict.fromkeys(markers, True)
    changes = {
        id_: {"special": not token["special"]}
        for id_, token in added.items()
        if wanted.get(token["content"], token["special"]) != token["special"]
    }
    if changes:
        with _edited(files, "tokenizer.json") as rules:
            for token in rules.get("added_tokens", ()):
                token |= changes.get(token["id"], {})
    with _edited(files, "tokenizer_config.json") as config:
        config |= {"eos_token": eos} if eos != tokenizer.eos_token else {}
        # transformers 5 leaves this out, but readers of tokenizer.model find added tokens here.
        config["added_tokens_decoder"] = {
            str(id_): token | changes.get(id_, {}) for id_, token in sorted(added.items())
        }
    with _edited(files, "special_tokens_map.json") as roles:
        for role, token in (tokenizer.special_tokens_map | {"eos_token": eos}).items():
            old = roles.get(role)
            if token and token != (old["content"] if isinstance(old, dict) else old):
                roles[role] = token
    with _edited(files, "added_tokens.json") as ids:
        beyond = (id_ for id_ in added if id_ >= tokenizer.vocab_size)
        ids |= {added[id_]["content"]: id_ for id_ in beyond}


def _keep_eos_of_templates(files: dict[str, bytes], eos: str | None) -> bool:
    """Make templates that write `eos_token` go on writing the old one. Return whether any does."""
    names = [name for name in files if name.endswith(".jinja") and b"eos_token" in files[name]]
    for name in names:
        line = f"{{% set eos_token = {json.dumps(eos or '', ensure_ascii=False)} %}}\n"
        files[name] = line.encode() + files[name]
    return bool(names)


def _drop_other_templates(files: dict[str, bytes], own: Collection[str]) -> None:
    """Remove templates from legacy files, which a processor would prefer to the tokenizer's."""
    for name in ("chat_template.json", "chat_template.jinja"):
        if name not in own:
            files.pop(name, None)
    with _edited(files, "processor_config.json") as config:
        config.pop("chat_template", None)


@contextmanager
def _edited(files: dict[str, bytes], name: str) -> Iterator[dict[str, Any]]:
    """Yield a JSON file's content, and rewrite the file if it exists and the content changes."""
    content = json.loads(files.get(name, "{}"))
    yield content
    if name in files and content != json.loads(files[name]):
        files[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
