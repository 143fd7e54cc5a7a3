"""Inferring the task from the options, the model and the first rows, when --task is not given."""

import itertools
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.logs import messages
from dstrain.data.corpus import by_name
from dstrain.data.rows import folded
from dstrain.data.sources import SourceOpener
from dstrain.models.source import ModelSource
from dstrain.models.tasks.task_spec import all_tasks

_ROWS_LOOKED_AT = 20


def infer_task(options: RunConfig, source: ModelSource) -> str:
    tasks = all_tasks()
    implied = [task for task in tasks if any(map(options.is_changed, task.implied_by))]
    found = implied or [task for task in tasks if task.recognises_model(source)]
    if not found and options.dataset is None and options.eval_dataset is None:
        found = [task for task in tasks if task.is_default_for(source.is_encoder)] or tasks
    return found[0].name if found else task_suggested_by_rows(options, source.is_encoder)


def task_suggested_by_rows(options: RunConfig, is_encoder: bool) -> str:
    default, *others = all_tasks()
    tasks = [*others, default]  # The default task takes the most kinds of row, so it is asked last.

    def suggestion(row: Any) -> str | None:
        fields = folded(row)
        return next((t.name for t in tasks if t.recognises_row(fields, options, is_encoder)), None)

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
    fallback = next((task for task in tasks if task.is_default_for(is_encoder)), default)
    return next(filter(None, suggestions), fallback.name)
