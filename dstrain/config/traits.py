"""What the rest of the package needs to know of an option. Each is declared on its field."""

from enum import IntFlag, auto


class Trait(IntFlag):
    # Every option decides one of these three. A resume refuses only a changed result.
    RESULT = auto()
    LAYOUT = auto()
    OUTPUT = auto()
    DECIDES = RESULT | LAYOUT | OUTPUT

    # The commands, besides `train`, that read it.
    EVAL = auto()
    PREDICT = auto()
    CHAT = auto()
    SCORING = EVAL | PREDICT
    INFERENCE = SCORING | CHAT

    NO_DRY_RUN = auto()  # `check` and `profile` keep and report nothing, so they drop it.
    FINETUNE = auto()  # A Trainer refuses it, unless it is also marked TRAINER.
    TRAINER = auto()
    PATH = auto()  # A resume compares what it points to, since paths differ between machines.
    FIXED = auto()  # With it changed, a checkpoint's tensors would mean something else.
    STREAM = auto()  # With it changed, a position in a stream would mean something else.
    EXPORTED = auto()  # An exported model already has what it did to the source model.
