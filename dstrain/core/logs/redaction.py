"""Masks secrets in all that a run writes or sends, and escapes control characters."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
# A tokenizer's pad_token and the like are no secret.
_NAME = (
    r"(?<![a-z])(?:(?<!(?:bos|eos|pad|unk|sep|cls|per)_)(?<!(?:mask|stop)_)token"
    r"|secret|passw(?:or)?d|(?:api|access|secret|private|account)[_-]?key)"
)
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"(?:{_NAME}|_key)$", re.IGNORECASE)
_SHORTEST_SECRET = 8
# Each keeps its first group, and masks the rest of the match.
_PATTERNS = [
    re.compile(r"(://)[^\s/?#\"]+(?=@)"),
    re.compile(r"(://)[^\s/?#\":]+:(?!\d+/)[^\s@\"]+(?=@)"),  # a password with a slash in it
    re.compile(rf"({_NAME}: )(?=\S*\d)(?=\S*[a-z])[^\s\"']{{{_SHORTEST_SECRET},}}", re.I),
    re.compile(r"([?&](?:[\w.-]{0,40}[_-])?(?:sig|signature|key|credential)=)[^\s&#\"']+", re.I),
    re.compile(rf"({_NAME}(?:=[\"']?|[\"']: ?[\"']))[^\s&\"',;<\[][^\s&\"',;]*", re.I),
    re.compile(rf"(--[\w-]{{0,40}}{_NAME} |\bBearer )[^\s\"']{{{_SHORTEST_SECRET},}}", re.I),
    re.compile(r"()(?<![A-Za-z0-9])(?:(?:hf|gh[pousr])_[A-Za-z0-9]{30,}|AKIA[A-Z0-9]{16})"),
    re.compile(r"()(?<![A-Za-z0-9])(?:wandb_v1|github_pat)_\w{30,}"),
]
# This leaves out the tab and the newline, and includes Unicode's bidirectional overrides.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, as in `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def redact(text: str, secrets: Sequence[str] | None = None) -> str:
    """Mask secrets, recognised by their place in a URL, name or form, or from the environment."""
    for secret in _known_secrets() if secrets is None else secrets:
        text = text.replace(secret, MASK)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def redacted(content: Any) -> Any:
    """Return a copy of JSON content with secrets masked at any depth."""
    secrets = _known_secrets()

    def masked(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {
                masked(k): MASK if _is_named_secret(k, v) else masked(v) for k, v in node.items()
            }
        if isinstance(node, list | tuple):
            return list(map(masked, node))
        return redact(node, secrets) if isinstance(node, str) else node

    return masked(content)


def may_be_same(one: Any, other: Any) -> bool:
    """Return whether two values are equal, apart from places where one of them is masked."""

    def covers(masked: Any, plain: Any) -> bool:
        pattern = ".+".join(map(re.escape, str(masked).split(MASK)))
        return MASK in str(masked) and bool(re.fullmatch(pattern, str(plain)))

    return bool(one == other) or covers(one, other) or covers(other, one)


def _is_named_secret(name: Any, value: Any) -> bool:
    return bool(isinstance(value, str) and value and _SECRET_NAME.search(str(name)))


def _known_secrets() -> list[str]:
    return sorted(_secrets_in_environment(), key=len, reverse=True)


def _secrets_in_environment() -> Iterator[str]:
    for name in filter(_SECRET_VARIABLE.search, os.environ):
        value = os.environ.get(name, "").strip()
        # A *_KEY often names a column, cache or file, and a plain word occurs in other text too.
        is_likely = _SECRET_NAME.search(name) or re.fullmatch(r"[^/.]{20,}", value)
        is_word = re.fullmatch(r"[a-z]{,15}", value)
        if is_likely and not is_word and len(value) >= _SHORTEST_SECRET:
            yield value
