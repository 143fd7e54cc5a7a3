"""Which options belong to which task, and the defaults that differ between tasks."""

from collections.abc import Iterator
from typing import Any

from dstrain.config.options import RunConfig, options_where
from dstrain.core.errors import UserError

_DECODERS = ("causal_lm", "dpo")
_GENERATORS = (*_DECODERS, "seq2seq")
_ONLY_FOR: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(options_where("group", "Preferences"), ("dpo",)),
    **dict.fromkeys(options_where("group", "Classification"), ("classification",)),
    **dict.fromkeys(options_where("group", "Generation"), _GENERATORS),
    **dict.fromkeys(("chosen_column", "rejected_column"), ("dpo",)),
    **dict.fromkeys(("label_column", "text_pair_column"), ("classification",)),
    **dict.fromkeys(("wrap_in_chat_template", "chat_template_path"), _DECODERS),
    **dict.fromkeys(("messages_column", "router_aux_loss_coef"), _DECODERS),
    **dict.fromkeys(("fused_kernels", "torch_compile"), _DECODERS),
    "top_k": (*_GENERATORS, "classification"),
    "text_column": ("causal_lm", "classification"),
    "prompt_column": _GENERATORS,
    "completion_column": ("causal_lm", "seq2seq"),
    "train_on": ("causal_lm",),
}
DEFAULTS: dict[str, dict[str, Any]] = {"dpo": {"learning_rate": 1e-6, "disable_dropout": True}}


def applies(option: str, task: str) -> bool:
    return task in _ONLY_FOR.get(option, (task,))


def task_implied_by(options: RunConfig) -> str | None:
    """The task whose own options were given."""
    owners = [_ONLY_FOR[name] for name in _ONLY_FOR if options.is_changed(name)]
    return next((tasks[0] for tasks in owners if tasks in (("dpo",), ("classification",))), None)


def check_fit_task(options: RunConfig) -> None:
    if problems := list(_problems(options)):
        raise UserError.listing(
            f"some options do not fit the task, {options.task}",
            problems,
            "Leave them out, or set --task.",
        )


def _problems(options: RunConfig) -> Iterator[str]:
    for name, tasks in _ONLY_FOR.items():
        if options.is_changed(name) and options.task not in tasks:
            yield f"--{name} is for {' and '.join(tasks)}"
