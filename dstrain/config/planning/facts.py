"""These are the facts about the machine, the model, the data and the run that planning uses."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrain.core.errors import UserError, suggest
from dstrain.core.gpus import GPUS

_WIDTH_KEYS = ("hidden_size", "hidden_sizes", "d_model", "n_embd", "n_embed", "dim", "embed_dim")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


@dataclass(frozen=True)
class Machine:
    world_size: int = 1
    device: str = "cpu"  # or "cuda"
    native_bf16: bool = False
    memory_per_rank: int = 8 * 2**30  # on its device
    has_deepspeed: bool = True
    nodes: int = 1
    host_memory_per_rank: int | None = None  # beside a GPU, if it is known
    gpu: str = ""  # its key in GPUS, if it has one
    is_xla: bool = False  # It is planned for as a CPU with the XLA device's memory.


@dataclass(frozen=True)
class ModelShape:
    hidden_size: int
    num_layers: int

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape | None":
        """Return the largest sizes anywhere in a Hugging Face config, or None without a width."""
        width = max(_sizes(config, _WIDTH_KEYS), default=None)
        return cls(width, max(_sizes(config, _DEPTH_KEYS), default=1)) if width else None

    @classmethod
    def from_parameters(cls, shapes: Iterable[Sequence[int]]) -> "ModelShape":
        """Return the shape of a transformer with the same width and weight count as a module."""
        # A matrix's shorter side is the width; the longer may be a vocabulary.
        matrices = [(shape[0], shape[1]) for shape in shapes if len(shape) >= 2] or [(1, 1)]
        width = max(map(min, matrices))
        weights = sum(rows * columns for rows, columns in matrices)
        return cls(width, max(1, round(weights / (12 * width**2))))


@dataclass(frozen=True)
class DataShape:
    examples: int  # in an epoch; 0 for a stream, whose runs are measured in steps
    longest: int
    longest_in_evaluation: int = 0
    completions: int = 0  # that are sampled for each example, if it is only a prompt
    repeats: int = 1  # the steps that are taken on each batch
    mean_length: float | None = None  # Without it, every example counts as the longest.


@dataclass(frozen=True)
class Position:
    """A position says how far a run has come, independently of the layout."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # examples taken from this epoch
    streams: Sequence[Any] = ()  # where each stream resumes


def _sizes(config: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _sizes(value, keys)
        elif key in keys:
            sizes = value if isinstance(value, list | tuple) else [value]
            yield from (size for size in sizes if isinstance(size, int))


def with_gpu(machine: Machine, spelling: str) -> Machine:
    def squashed(name: str) -> str:
        return re.sub(r"^nvidia|gb$", "", re.sub(r"[\s_-]", "", name.lower()))

    names = {squashed(name): name for name in GPUS} | {"h10080": "H100"}
    if (name := names.get(squashed(spelling))) is None:
        sizes = [name for name in GPUS if name.lower().startswith(f"{spelling.lower()}-")]
        advice = f"choose from {', '.join(sizes)}" if sizes else suggest(spelling, GPUS)
        raise UserError(
            f"--gpu {spelling} is not known; {advice}\n"
            "For any other, name a similar one and give its memory as --memory_limit."
        )
    return replace(
        machine,
        device="cuda",
        gpu=name,
        is_xla=False,
        native_bf16=GPUS[name].has_bf16,
        memory_per_rank=int(GPUS[name].gib * 2**30),
        host_memory_per_rank=None,
    )
