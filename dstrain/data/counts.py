"""Telling the user what became of their rows."""

from collections import Counter
from collections.abc import Iterator

from dstrain.core.errors import UserError
from dstrain.data.encoders.base import Encoder

_EACH_TURN = " Pass --train_on each_turn to train each turn in the context that it is served in."
_DROPPED_BY_TEMPLATE = {
    "reasoning_dropped": (
        "the chat template drops the reasoning of {count:,} trained turn(s).{hint}"
    ),
    "text_dropped": (
        "the chat template drops the text beside a tool call from {count:,} trained turn(s).{hint}"
    ),
    "prefill_dropped": (
        "the chat template writes {count:,} trained turn(s) without the reasoning marker that "
        "ends its generation prompt.{hint}"
    ),
    "reasoning_unwritten": (
        "the chat template has no place for reasoning, so that of {count:,} turn(s) is not "
        "trained. To train it, put it in the content, or set --chat_template_path."
    ),
    "text_unwritten": (
        "the chat template has no place for text beside a tool call, so that of {count:,} "
        "turn(s) is not trained. To train it, set --chat_template_path."
    ),
    "message_unwritten": (
        "the chat template leaves a system, user or tool message out of {count:,} conversation(s)"
    ),
    "tools_unwritten": "the chat template leaves the tools out of {count:,} conversation(s)",
    "unstoppable": (
        "the chat template ends a turn with text that is not one token, so generation will "
        "not stop there. Add that marker with --added_tokens."
    ),
}


def describe_counts(counts: Counter[str]) -> str:
    kinds = ("rows", "examples", "tokens", "targets")
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds)


def describe_sizes(trained: int | None, held_out: int, evaluated: int | None) -> str:
    """None stands for a stream, whose examples are not counted."""
    parts = [
        "a stream to train on" if trained is None else f"{trained:,} examples to train on",
        held_out and f"{held_out:,} held out for evaluation",
        "a stream to evaluate on"
        if evaluated is None
        else evaluated and f"{evaluated:,} to evaluate on",
    ]
    return ", ".join(map(str, filter(None, parts))) + ("" if any(parts[1:]) else ", none held out")


def remarks(counts: Counter[str], first_skipped: str | None, encoder: Encoder) -> Iterator[str]:
    """Whatever was lost or may surprise."""
    limit = f"--max_length {encoder.max_length}"
    if first_skipped:
        yield (
            f"{counts['skipped']:,} bad row(s) skipped, the first at "
            f"{first_skipped.splitlines()[0]}"
        )
    if counts["truncated"]:
        yield (
            f"{counts['truncated']:,} row(s) truncated to {limit} "
            f"({encoder.options.truncation_mode})"
        )
    if too_long := counts["too_long"] - counts["truncated"]:
        yield f"{too_long:,} row(s) dropped, because {limit} left them no target"
    if counts["prompts_cut"]:
        yield f"{counts['prompts_cut']:,} prompt(s) cut to their last {encoder.max_length} tokens"
    if counts["same_answers"]:
        yield f"{counts['same_answers']:,} row(s) dropped, because their two answers are the same"
    if empty := counts["dropped"] - too_long - counts["same_answers"]:
        yield f"{empty:,} row(s) dropped, because they have no target: no text or no assistant turn"
    yield from template_remarks(counts, encoder).values()
    if counts["string_pairs"] and encoder.tokenizer.chat_template:
        yield (
            "prompts and completions are joined as they stand. This model has a chat template; "
            "pass --wrap_in_chat_template to use them as a conversation."
        )


def template_remarks(counts: Counter[str], encoder: Encoder) -> dict[str, str]:
    """What the chat template drops, by the name of its count."""
    hint = _EACH_TURN if "train_on" in encoder.row_options else ""
    return {
        kind: text.format(count=counts[kind], hint=hint)
        for kind, text in _DROPPED_BY_TEMPLATE.items()
        if counts[kind]
    }


def nothing_to_train_on(name: str, counts: Counter[str], max_length: int) -> UserError:
    if not counts["rows"]:
        return UserError(f"{name} is empty\nGive a data set with at least one row.")
    if counts["skipped"] == counts["rows"]:
        return UserError(f"every row of {name} is bad\nLeave --skip_bad_rows out to see why.")
    if counts["same_answers"] == counts["rows"]:
        return UserError(
            f"every row of {name} has the same answer twice\n"
            "Check --chosen_column and --rejected_column."
        )
    if counts["too_long"]:
        return UserError(
            f"no row of {name} has a target left within --max_length {max_length}\n"
            "Raise --max_length, or pass --truncation_mode keep_end."
        )
    return UserError(
        f"no row of {name} has a target to train on\n"
        "A row needs some text, a completion, or an assistant's turn."
    )
