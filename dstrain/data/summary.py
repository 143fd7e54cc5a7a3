"""Telling the user what became of their rows."""

from collections import Counter
from collections.abc import Iterator

from dstrain.data.encoders.base import Encoder
from dstrain.errors import UserError


def describe_counts(counts: Counter[str]) -> str:
    kinds = ("rows", "examples", "tokens", "targets")
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds)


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
    if counts["left_out"]:
        yield (
            "the chat template leaves a message or the reasoning out of "
            f"{counts['left_out']:,} row(s)"
        )
    if counts["unstoppable"]:
        yield (
            "the chat template ends a turn with text that is not one token, so generation will "
            "not stop there. Add that marker with --added_tokens."
        )
    if counts["string_pairs"] and encoder.tokenizer.chat_template:
        yield (
            "prompts and completions are joined as they stand. This model has a chat template; "
            "pass --wrap_in_chat_template to use them as a conversation."
        )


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
