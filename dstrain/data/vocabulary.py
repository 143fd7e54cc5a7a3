"""Which tokens of the vocabulary a language model's training data uses."""

from typing import Any

import numpy as np

from dstrain.config.planning.facts import Position
from dstrain.data.corpus import Corpus
from dstrain.data.examples import Preference
from dstrain.data.order import Epochs, Subset

EXAMPLES_READ_AHEAD = 256


def tokens_in(corpus: Corpus) -> frozenset[int]:
    """Return the ids in the training data. They do not depend on the batch size or the layout.

    A stream is not known ahead, so its first examples stand in for it, together with the EOS token
    and every marker that the chat template can write.
    """
    inputs = (0, 2) if corpus.encoder.kind is Preference else (0,)  # among an example's arrays
    if isinstance(corpus.training, Epochs):
        files = map(_whole_file, corpus.training.examples.parts)
        return frozenset().union(*(file.distinct_values(inputs) for file in files))
    first = next(corpus.training.draws(Position(), EXAMPLES_READ_AHEAD)).examples
    ids = np.concatenate([example.to_arrays()[index] for example in first for index in inputs])
    return frozenset(np.unique(ids).tolist()) | _markers(corpus.encoder.tokenizer)


def _whole_file(examples: Any) -> Any:
    while isinstance(examples, Subset):  # held-out rows count too: the cache is scanned as a whole
        examples = examples.examples
    return examples


def _markers(tokenizer: Any) -> set[int]:
    template = str(tokenizer.chat_template or "")
    added = tokenizer.added_tokens_decoder.items()
    markers = {index for index, token in added if token.content in template}
    return markers | {tokenizer.eos_token_id} - {None}
