"""Changes to the tokenizer that the options ask for. The export carries them too."""

import os
from pathlib import Path
from typing import Any

import jinja2
import transformers

from dstrain.config.options import RunConfig
from dstrain.config.values import is_template
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import read_config_text

# A reference model needs these as the policy has them, or its tokens would differ.
TOKENIZER_OPTIONS = (
    "added_tokens",
    "special_tokens",
    "chat_template_path",
    "tokenizer_name_or_path",
)
GREW = "dstrain_added_tokens"  # This attribute says whether the options added tokens.
# This attribute lists a template's tokens that servers must show, such as <think>.
VISIBLE = "dstrain_visible_tokens"
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
LLAMA3 = (
    "{{ bos_token or '' }}{% for turn in messages %}<|start_header_id|>{{ turn.role }}"
    "<|end_header_id|>\n\n{{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_BUILT_IN = {"chatml": (CHATML, CHATML_TOKENS), "llama3": (LLAMA3, LLAMA3_TOKENS)}


def adapt_tokenizer(tokenizer: Any, options: RunConfig) -> None:
    size = len(tokenizer)
    if options.special_tokens:
        tokenizer.add_special_tokens(dict(options.special_tokens))
    if options.chat_template_path:
        tokenizer.chat_template, markers = _template_from(options.chat_template_path)
        tokenizer.add_tokens(list(markers), special_tokens=True)
        setattr(tokenizer, VISIBLE, [token for token, special in markers.items() if not special])
    tokenizer.add_tokens(list(options.added_tokens))
    setattr(tokenizer, GREW, len(tokenizer) > size)


def _template_from(source: str) -> tuple[Any, dict[str, bool]]:
    """Return a template, and the added tokens that it writes, each with its `special` flag."""
    if os.path.isfile(source):  # noqa: PTH113 - Path raises on a template, as too long a name
        return _checked(read_config_text(Path(source)), source), {}
    if source.lower() in _BUILT_IN:
        template, markers = _BUILT_IN[source.lower()]
        return template, dict.fromkeys(markers, True)
    if is_template(source):
        return _checked(source, "--chat_template_path"), {}
    try:
        other = transformers.AutoTokenizer.from_pretrained(source)
        template = other.get_chat_template()
    except Exception as error:  # transformers raises many kinds of error for a wrong name.
        raise UserError(
            f"--chat_template_path {source} is neither a file nor a model with a chat template: "
            f"{first_line(error)}\nName a Jinja file, a chat model, chatml or llama3."
        ) from None
    added = {token.content: token.special for token in other.added_tokens_decoder.values()}
    return template, {token: added[token] for token in added if token.strip() and token in template}


def _checked(template: str, name: str) -> str:
    if "messages" not in template:
        raise UserError(f"{name} never mentions `messages`\nName a Jinja chat template.")
    try:
        list(jinja2.Environment().lex(template))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(
            f"{name}, line {error.lineno}: {error.message}\nFix the template."
        ) from None
    return template
