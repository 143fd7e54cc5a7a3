"""Tell the user what became of their rows."""

from collections import Counter
from collections.abc import Iterator

from dstrain.core.errors import UserError
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import Item

_EACH_TURN = " Pass --train_on each_turn to train each turn in the context that it is served in."
_WHAT_THE_TEMPLATE_DOES = {
    "reasoning_dropped": "drops the reasoning of {count:,} trained turn(s).{hint}",
    "text_dropped": "drops the text beside a tool call from {count:,} trained turn(s).{hint}",
    "prefill_dropped": (
        "writes {count:,} trained turn(s) without the reasoning marker that ends its generation "
        "prompt.{hint}"
    ),
    "reasoning_unwritten": (
        "has no place for reasoning, so that of {count:,} turn(s) is not trained. "
        "To train it, put it in the content, or set --chat_template_path."
    ),
    "text_unwritten": (
        "has no place for text beside a tool call, so that of {count:,} turn(s) is not trained. "
        "To train it, set --chat_template_path."
    ),
    "message_unwritten": "leaves a system, user or tool message out of {count:,} conversation(s)",
    "tools_unwritten": "leaves the tools out of {count:,} conversation(s)",
    "unstoppable": (
        "ends a turn with text that is not one token, so generation will not stop there. "
        "Add that marker with --added_tokens."
    ),
}


def describe_counts(counts: Counter[str]) -> str:
    kinds = ["rows", "examples", "tokens"]
    if counts["targets"] or not counts["examples"]:  # Prompts to sample from have none.
        kinds.append("targets")
    if counts["images"]:
        kinds.append("images")
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds)


def count_images(example: Item, counts: Counter[str]) -> None:
    counts["images"] += len(example.images)
    counts["image_tokens"] += sum(len(image.tokens) for image in example.images)


def describe_sizes(trained: int | None, held_out: int, evaluated: int | None) -> str:
    """Describe the size of each split. None stands for a stream, whose examples are not counted."""
    training = "a stream" if trained is None else f"{trained:,} examples"
    others = [f"{held_out:,} held out for evaluation"] if held_out else []
    if evaluated is None:
        others.append("a stream to evaluate on")
    elif evaluated:
        others.append(f"{evaluated:,} to evaluate on")
    return f"{training} to train on, {', '.join(others) or 'none held out'}"


def remarks(counts: Counter[str], first_skipped: str | None, encoder: Encoder) -> Iterator[str]:
    """Yield a remark on everything that was lost or may surprise the user."""
    limit = f"--max_length {encoder.max_length}"
    if first_skipped:
        first = first_skipped.splitlines()[0]
        yield f"{counts['skipped']:,} bad row(s) skipped, the first at {first}"
    if truncated := counts["truncated"]:
        yield f"{truncated:,} row(s) truncated to {limit} ({encoder.options.truncation_mode})"
    if too_long := counts["too_long"] - truncated:
        yield f"{too_long:,} row(s) dropped, because {limit} left them no target"
    if counts["prompts_cut"]:
        kept = encoder.options.max_prompt_length or encoder.max_length
        yield f"{counts['prompts_cut']:,} prompt(s) cut to their last {kept} tokens"
    if counts["same_answers"]:
        yield f"{counts['same_answers']:,} row(s) dropped, because their two answers are the same"
    if empty := counts["dropped"] - too_long - counts["same_answers"]:
        yield f"{empty:,} row(s) dropped, because they have no target: no text or no assistant turn"
    if counts["captions"]:
        yield (
            f"{counts['captions']:,} row(s) of plain text are trained without their image. "
            "To train on captions, write each as a prompt and a completion."
        )
    yield from template_remarks(counts, encoder).values()
    if counts["string_pairs"] and encoder.tokenizer.chat_template:
        yield (
            "prompts and completions are joined as they stand. This model has a chat template; "
            "pass --wrap_in_chat_template to use them as a conversation."
        )


def template_remarks(counts: Counter[str], encoder: Encoder) -> dict[str, str]:
    """Return remarks on what the chat template drops, keyed by the name of the counter."""
    hint = _EACH_TURN if "train_on" in encoder.row_options else ""
    return {
        kind: "the chat template " + text.format(count=counts[kind], hint=hint)
        for kind, text in _WHAT_THE_TEMPLATE_DOES.items()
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
