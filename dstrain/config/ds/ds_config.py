"""DSConfig is a working copy of a DeepSpeed config that records the reason for each change."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

AUTO = "auto"
ZERO = "zero_optimization"


@dataclass
class DSConfig:
    """This wraps a DeepSpeed config, whose keys it addresses as in "zero_optimization.stage"."""

    name: str
    tree: dict[str, Any]
    origins: dict[str, str] = field(default_factory=dict)  # by path, why a value was changed
    notices: list[str] = field(default_factory=list)

    def copy(self) -> "DSConfig":
        return copy.deepcopy(self)

    def get(self, path: str) -> Any:
        node: Any = self.tree
        for key in path.split("."):
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def literal(self, path: str) -> Any:
        """Return the value at a path, or None if it is absent or "auto"."""
        value = self.get(path)
        return None if value == AUTO else value

    def set(self, path: str, value: Any, origin: str) -> None:
        *sections, key = path.split(".")
        node = self.tree
        for section in sections:
            if not isinstance(node.get(section), dict):
                node[section] = {}
            node = node[section]
        node[key] = value
        self.origins[path] = origin

    def fill(self, path: str, value: Any, origin: str) -> None:
        """Set a key that is absent or "auto"."""
        if self.literal(path) is None:
            self.set(path, value, origin)

    def rewrite(self, path: str, value: Any, reason: str) -> None:
        """Set a key whatever the user wrote, and record the value that it replaces."""
        written = self.literal(path)
        if written is None:
            self.set(path, value, reason)
        elif written != value:
            self.set(path, value, f"rewritten from {spell(written)}: {reason}")

    def pop(self, path: str) -> Any:
        section, _, key = path.rpartition(".")
        node = self.get(section) if section else self.tree
        return node.pop(key, None) if isinstance(node, dict) else None

    def drop(self, path: str, reason: str) -> None:
        if self.pop(path) is not None:
            self.note(f"{path} is left out: {reason}")

    def note(self, text: str) -> None:
        self.notices.append(f"{self.name}: {text}")

    @property
    def stage(self) -> int:
        return int(self.literal(f"{ZERO}.stage") or 0)

    @property
    def leaves_stage_open(self) -> bool:
        return bool(self.get(f"{ZERO}.stage") == AUTO)

    def offload_device(self, what: str) -> str | None:
        """Return the device that "optimizer" or "param" is offloaded to, or None."""
        device = self.literal(f"{ZERO}.offload_{what}.device")
        return None if device == "none" else device


def automatic() -> DSConfig:
    """Return the config that `--ds_config auto` stands for."""
    sizes = (
        *("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"),
        *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
        *("stage3_max_live_parameters", "stage3_max_reuse_distance"),
    )
    offloads = {f"offload_{what}": {"device": AUTO} for what in ("optimizer", "param")}
    zero = {"stage": AUTO, **offloads, "overlap_comm": True, **dict.fromkeys(sizes, AUTO)}
    return DSConfig("--ds_config auto", {ZERO: zero})


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and value of every key that is not a section."""
    if not isinstance(node, dict):
        yield path, node
        return
    for key, child in node.items():
        yield from leaves(child, f"{path}.{key}" if path else key)


def spell(value: Any) -> str:
    """Return a value as JSON would spell it, shortened for a message."""
    text = str(value).lower() if isinstance(value, bool) else repr(value).replace("'", '"')
    return text if len(text) <= 60 else f"{text[:57]}..."
