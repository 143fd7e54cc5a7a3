"""Which task a data set looks meant for."""

import itertools
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.logs import messages
from dstrain.data.cells import folded
from dstrain.data.corpus import by_name
from dstrain.data.encoders.labelled import TEXT_COLUMNS
from dstrain.data.encoders.preference import answer_columns
from dstrain.data.shapes import Recogniser
from dstrain.data.sources import SourceOpener

_ROWS_LOOKED_AT = 20


def task_suggested_by_rows(options: RunConfig, is_encoder: bool) -> str:
    def suggestion(written: Any) -> str | None:
        fields = folded(written)
        if answer_columns(fields, options):
            return "dpo"
        texts = [(options.text_column.strip().lower(),)] if options.text_column else TEXT_COLUMNS
        others = {name: fields[name] for name in fields.keys() - {"text", *texts[0]}}
        if Recogniser(options).is_row(others):
            return "causal_lm"
        has_text = any(fields.keys() >= set(columns) for columns in texts)
        if has_text and (is_encoder or "label" in fields):
            return "classification"
        return "causal_lm" if Recogniser(options).is_row(fields) else None

    is_training = options.dataset is not None
    first = next(iter(by_name(options.dataset if is_training else options.eval_dataset).values()))
    split = options.dataset_train_split if is_training else options.dataset_test_split
    opener = SourceOpener(
        options.dataset_config,
        options.streaming,
        lambda row: bool(suggestion(row)),
        ignored=options.ignore_columns,
    )
    # Finding where a slice begins may take a pass over the data, and any rows will do here.
    split = split.partition("[")[0]
    with messages.muted():
        rows = list(itertools.islice(opener.open(first, split).rows(), _ROWS_LOOKED_AT))
    suggestions = (suggestion(row.fields) for row in rows if isinstance(row.fields, dict))
    return next(filter(None, suggestions), "classification" if is_encoder else "causal_lm")
