"""Finding tokens that pre-training never saw, such as a base model's chat markers.

Their rows in the embedding or the head are zero, or the same as those of other unused tokens. With
those rows frozen, no adapter in the layers between can tell such a token from the others.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from dstrain.core.tensors import full_shape
from dstrain.models.source import ModelSource

# Rows are the same if they are closer than this share of a typical row's distance from the mean.
# <|im_end|> is at 0.02 in SmolLM2-135M and at 0.19 in its Instruct version; words are above 0.3.
_SAME = 0.1
_COLUMNS = 128  # This many are enough to measure a distance.
_MOST_SPARE_ROWS = 512


def untrained_tokens(model: Any, source: ModelSource, used: Collection[int]) -> list[int]:
    """Return those of the used tokens that have an untrained row.

    The rows are read from the model's files, so neither precision nor sharding changes the answer.
    Where the files have not been downloaded yet, every added token counts, as an upper bound.
    """
    embedding, tokenizer = model.get_input_embeddings(), source.tokenizer
    rows = int(source.config.get_text_config().vocab_size)
    ids = torch.tensor(sorted(token for token in used if token < rows), dtype=torch.int64)
    added = torch.tensor(sorted(tokenizer.added_tokens_decoder), dtype=torch.int64)
    folder = source.config_file.parent
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        return ids[torch.isin(ids, added)].tolist()
    # Spare rows are those of reserved tokens, and those that pad the vocabulary to a round size.
    spare = torch.cat([added[added < rows], torch.arange(min(len(tokenizer), rows), rows)])
    matrices = _matrices(source, (rows, full_shape(embedding.weight)[1]))
    verdicts = [_is_untrained(matrix, ids, spare) for matrix in matrices]
    if not verdicts:
        return []
    votes = torch.stack(verdicts)  # [matrices, ids]
    # The padding token's input row is zero by design, so its head row decides.
    padding = getattr(embedding, "padding_idx", None)
    is_padding = ids == (-1 if padding is None else padding)
    return ids[torch.where(is_padding, votes.all(0), votes.any(0))].tolist()


def _matrices(source: ModelSource, shape: tuple[int, int]) -> Iterator[Tensor]:
    """Yield the embedding's and the head's first columns. Their keys vary, their shape does not."""
    for path in source.weight_files():
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                parts = map(file.get_slice, file.keys())
                yield from (one[:, :_COLUMNS] for one in parts if tuple(one.get_shape()) == shape)
        else:
            tensors = torch.load(path, "cpu", weights_only=True).values()
            yield from (one[:, :_COLUMNS] for one in tensors if one.shape == shape)


def _is_untrained(matrix: Tensor, ids: Tensor, spare: Tensor) -> Tensor:
    """Compare added tokens with every row, and the many other tokens only with spare rows."""
    matrix = matrix.double()  # [vocabulary, columns], in fp64 so that every machine agrees
    limit = _SAME * (matrix - matrix.mean(0)).norm(dim=1).median()

    def has_duplicate(tokens: Tensor, among: Tensor) -> Tensor:
        found = torch.zeros(len(tokens), dtype=torch.bool)
        own = matrix[tokens]
        for others in among.split(_MOST_SPARE_ROWS):
            is_near = torch.cdist(own, matrix[others]) < limit
            found |= (is_near & (tokens[:, None] != others)).any(1)
        return found

    verdict = (matrix[ids].norm(dim=1) < limit) | has_duplicate(ids, spare[-_MOST_SPARE_ROWS:])
    is_added = torch.isin(ids, spare)
    verdict[is_added] |= has_duplicate(ids[is_added], torch.arange(len(matrix)))
    return verdict
