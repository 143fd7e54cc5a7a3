"""Read the marks by which a data set says what to train. Each is obeyed, or named in an error."""

from typing import Any

from dstrain.data.images.rows import RowImages
from dstrain.data.rows import BadColumns, BadRow, Fields, from_json, is_empty, listed

# These keys mark a message or a content part. True or 1 means trained, except for "masked".
_SWITCHES = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "masked"),
)
_BY_CHARACTER = ("train_detail", "training_detail", "reasoning_training_detail")
_MEDIA_LISTS = ("images", "videos", "audios", "rejected_images", "pixel_values", "input_features")
_MEDIA = ("image", "video", "audio", *_MEDIA_LISTS)
TURN_MARKS = frozenset((*_SWITCHES, *_BY_CHARACTER, *_MEDIA))

# These columns mark a row. Beside plain text, a `label`, `weight` or `image` only describes it.
REJECTED_COLUMNS = ("rejected_response", "rejected_messages", "non_preferred_output")
_WEIGHTS = ("sample_weight", "loss_weight", "loss_weights", "loss_scale", "loss_mask")
TEXT_MARKS = frozenset((*_MEDIA_LISTS, *_WEIGHTS))  # in a row of text or tokens
PREFERENCE_MARKS = TEXT_MARKS | {*_MEDIA, "weight", "margin", "rejected_tools"}
REPLY_MARKS = TEXT_MARKS | {*_MEDIA, *REJECTED_COLUMNS, "weight", "label", "kto_tag"}
PROMPT_MARKS = frozenset(_MEDIA)  # In prediction, only a missing part of the prompt matters.
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def pop_mark(turn: Fields, field: str) -> bool | None:
    """Take the marks off a message or a part. Return whether it is trained, or None if unmarked."""
    marks = []
    for key in sorted(turn.keys() & TURN_MARKS):
        value = turn.pop(key)
        if is_empty(value):
            continue
        if key in _MEDIA:
            raise BadRow(f"{field} has {key}, {cannot_read(key)}\nRemove it.")
        if key in _BY_CHARACTER:
            raise BadRow(
                f"{field}.{key} marks characters, but a turn is trained whole or not at all\n"
                'Mark the turn with "train": true or false instead.'
            )
        if (number := as_number(value)) not in (0, 1):
            raise BadRow(
                f"{field}.{key} is {value!r:.40}, but a turn is either trained or not\n"
                "Write 1 or true to train it, and 0 or false to keep it as context."
            )
        marks.append(bool(number) != (key == "masked"))
    return all(marks) if marks else None


def check_marks(fields: Fields, marks: frozenset[str], read: tuple[str | None, ...]) -> None:
    """Refuse a row if one of the `marks` columns that is not `read` would change what is learnt."""
    if marks.isdisjoint(fields):  # This is the fast path, which nearly every row takes.
        return
    for column in sorted(marks.intersection(fields).difference(read)):
        if isinstance(images := fields[column], RowImages):
            if images.cells and marks is TEXT_MARKS:
                raise BadRow(
                    f"plain text has no place for the column {column}\nWrite the row as a prompt "
                    f"and a completion, or pass --ignore_columns {column}."
                )
        elif not is_empty(fields[column]):
            _check_column(column, fields[column])


def cannot_read(media: str) -> str:
    """Return the end of a sentence that says why this kind of media is refused."""
    if media in ("image", "images", "image_url", "input_image"):
        return "but this model, in this task, reads only text"
    return "but only text and a prompt's images can be trained on, not audio, video or tensors"


def _check_column(column: str, value: Any) -> None:
    ignore = f"pass --ignore_columns {column}"
    if column in _MEDIA:
        if as_number(value) is None:  # A number is only a count or a flag.
            raise BadRow(
                f"the column {column} holds media, {cannot_read(column)}\n"
                f"To use the text without it, {ignore}."
            )
    elif column in REJECTED_COLUMNS:
        raise BadColumns(
            f"the column {column} makes this row a preference pair, but the task is not dpo\n"
            f"Pass --task dpo. To fine-tune on the preferred answers alone, {ignore}."
        )
    elif column in ("label", "kto_tag"):
        if column == "kto_tag" or as_number(value) in (0, 1):
            raise BadColumns(
                f"the column {column} marks a reply as good or bad, but the task is not kto\n"
                "Pass --task kto. To fine-tune on the good replies, keep only their rows and "
                f"remove the column. To train every row whatever it says, {ignore}."
            )
    elif column == "margin":
        if as_number(value) != 0:
            raise BadColumns(
                "the column margin shifts each pair's loss, which only --task reward can do\n"
                f"To train without margins, {ignore}."
            )
    elif column == "rejected_tools":
        raise BadRow(
            "the column rejected_tools gives the two answers different prompts\n"
            f"To give both the row's tools, {ignore}."
        )
    elif any(as_number(weight) not in (1, None) for weight in listed(from_json(value))):
        raise BadColumns(
            f"the column {column} weights a row or its tokens, which dstrain cannot do\n"
            "Weight whole sources with --dataset_weights, and mask tokens with labels of -100. "
            f"To train without it, {ignore}."
        )


def as_number(value: Any) -> float | None:
    """Return the number that a cell stands for, where true is 1. A CSV holds these as text."""
    try:
        return float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
