"""Which tokens of the vocabulary a language model's training data uses."""

from typing import Any

import numpy as np

from dstrain.data.corpus import Corpus
from dstrain.data.order import Epochs, Subset
from dstrain.planning.facts import Position

EXAMPLES_READ_AHEAD = 256


def tokens_in(corpus: Corpus) -> frozenset[int]:
    """Return the ids in the training data. They do not depend on the batch size or the layout.

    A stream is not known ahead, so its first examples stand in for it, together with the EOS token
    and every marker that the chat template can write.
    """
    if isinstance(corpus.training, Epochs):
        return frozenset().union(*map(_tokens_in_file, corpus.training.examples.parts))
    first = next(corpus.training.draws(Position(), EXAMPLES_READ_AHEAD)).examples
    values = np.concatenate([array for example in first for array in example.to_arrays()])
    return frozenset(np.unique(values[values >= 0]).tolist()) | _markers(corpus.encoder.tokenizer)


def _tokens_in_file(examples: Any) -> set[int]:
    while isinstance(examples, Subset):  # held-out rows count too: the cache is scanned as a whole
        examples = examples.examples
    return set(examples.token_ids())


def _markers(tokenizer: Any) -> set[int]:
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.items()
    markers = {index for index, token in added if token.content in template}
    return markers | {tokenizer.eos_token_id} - {None}
