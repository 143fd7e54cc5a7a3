"""Says how dstrain spells what another trainer, or a habit, calls by another name."""

import difflib
import re
from collections.abc import Iterable

from dstrain.config.dialects.table import NoEffect, Refused, Renamed, Ruled, Table, look_up

_STAGE = "give --ds_config zero1, zero2 or zero3"
_USUAL_WORDS = {
    **dict.fromkeys(
        ("effective_batch_size", "total_batch_size", "train_batch_size", "batch_size"),
        "give --global_batch_size for a step, or --per_device_train_batch_size for a micro-batch",
    ),
    **dict.fromkeys(("zero_stage", "zero", "deepspeed_stage", "use_deepspeed"), _STAGE),
    **dict.fromkeys(("deepspeed_config", "deepspeed_config_file"), "give --ds_config"),
    **dict.fromkeys(
        ("offload_optimizer_device", "offload_param_device", "offload", "cpu_offload"),
        "give --ds_config zero2_offload or zero3_offload",
    ),
    **dict.fromkeys(("num_processes", "num_gpus", "nproc_per_node"), "give --nproc"),
    **dict.fromkeys(
        ("accelerate_config", "config_file"),
        "start with `accelerate launch --config_file FILE -m dstrain`",
    ),
    **dict.fromkeys(("model", "model_name", "model_id", "model_path"), "give --model_name_or_path"),
    **dict.fromkeys(("data", "data_path", "train_file", "train_dataset"), "give --dataset"),
    **dict.fromkeys(("validation_file", "eval_file", "val_dataset"), "give --eval_dataset"),
    **dict.fromkeys(("seq_len", "max_seq_len", "block_size"), "give --max_length"),
    **dict.fromkeys(("gradient_clipping", "grad_clip", "clip_grad_norm"), "give --max_grad_norm"),
    "mixed_precision": "give --precision",
    "epochs": "give --num_train_epochs",
    "lr": "give --learning_rate",
    "dialect": "it says how to read a run file, so give it beside one",
}
_SPELT_ALIKE = 0.75


def describe_flag(name: str, known: Iterable[str]) -> str:
    """Return the end of a sentence that starts with "--name is not an option"."""
    from dstrain.config.dialects.recognising import DIALECTS  # Their rules import the options.

    if name in _USUAL_WORDS:
        return f"; {_USUAL_WORDS[name]}"
    for dialect in DIALECTS.values():
        match look_up(dialect.keys, name):
            case Renamed(option):
                return f"; what {dialect.title} calls so is --{option}"
            case Ruled(becomes):
                return f"; {dialect.title}'s becomes {becomes.replace('`', '')}"
            case NoEffect():
                return f"; {dialect.title}'s does not change what is learnt, so leave it out"
            case Refused(why):
                return f": {why.replace('`', '')}"
    return f"; did you mean --{meant}?" if (meant := misspelt(name, known)) else ""


def describe_unknown(name: str, keys: Table, title: str) -> str:
    if name in _USUAL_WORDS:
        return _USUAL_WORDS[name]
    meant = misspelt(name, keys)
    return f"dstrain knows no such key of {title}" + (f"; did you mean {meant}?" if meant else "")


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """Return the name that this is a typo of. One with another word in it means something else."""
    for candidate in difflib.get_close_matches(name, list(known), cutoff=_SPELT_ALIKE):
        if re.findall(r"\d+", name) != re.findall(r"\d+", candidate):
            continue
        words, theirs = name.split("_"), candidate.split("_")
        if len(words) != len(theirs):  # Only the underscores may differ, and one letter.
            one, other = "".join(words), "".join(theirs)
            changes = sum(line[0] != " " for line in difflib.ndiff(one, other))
            if changes <= 1:
                return candidate
        elif all(map(_are_alike, words, theirs)):
            return candidate
    return None


def _are_alike(word: str, other: str) -> bool:
    is_transposed = sorted(word) == sorted(other)
    return is_transposed or difflib.SequenceMatcher(None, word, other).ratio() >= _SPELT_ALIKE
