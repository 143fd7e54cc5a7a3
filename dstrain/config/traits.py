"""Traits tell the rest of dstrain how to treat an option. RunConfig declares them per field."""

from enum import IntFlag, auto


class Trait(IntFlag):
    # Every option decides one of these three. A resume refuses only a changed result.
    RESULT = auto()
    LAYOUT = auto()
    OUTPUT = auto()
    DECIDES = RESULT | LAYOUT | OUTPUT

    # These are the commands, besides `train`, that read the option.
    EVAL = auto()
    PREDICT = auto()
    CHAT = auto()
    SCORING = EVAL | PREDICT
    INFERENCE = SCORING | CHAT

    NO_DRY_RUN = auto()  # `check` and `profile` keep and report nothing, so they drop it.
    FINETUNE = auto()  # A Trainer refuses it, unless it is also marked TRAINER.
    TRAINER = auto()
    PATH = auto()  # A resume compares what it points to, since paths differ between machines.
    FIXED = auto()  # Changing it would invalidate a checkpoint's tensors.
    STREAM = auto()  # Changing it would invalidate a saved position in a stream.
    EXPORTED = auto()  # Its effect is already part of an exported model.
