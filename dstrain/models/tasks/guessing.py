"""Inferring the task from the options, the model and the first rows, when --task is not given."""

import itertools
from collections.abc import Callable
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.logs import messages
from dstrain.data.corpus import by_name
from dstrain.data.rows import folded
from dstrain.data.sources import SourceOpener
from dstrain.models.source import ModelSource
from dstrain.models.tasks.task_spec import TaskSpec, all_tasks

_ROWS_LOOKED_AT = 20


def infer_task(options: RunConfig, source: ModelSource) -> str:
    tasks = all_tasks()
    implied = [task for task in tasks if any(map(options.is_changed, task.implied_by))]
    asked = [name for task in implied for name in task.implied_by if options.is_changed(name)]
    implied = [task for task in implied if all(map(task.takes, asked))] or implied
    found = implied or [task for task in tasks if task.recognises_model(source)]
    if not found and options.dataset is None and options.eval_dataset is None:
        found = [task for task in tasks if task.is_default_for(source.is_encoder)] or tasks
    if len(found) > 1 and not implied and (options.dataset, options.eval_dataset) != (None, None):
        found = _reading_the_rows(found, options, source) or found
    return found[0].name if found else task_suggested_by_rows(options, source.is_encoder)


def task_suggested_by_rows(options: RunConfig, is_encoder: bool) -> str:
    default, *others = all_tasks()
    tasks = [*others, default]  # The default task takes the most kinds of row, so it is asked last.

    def suggestion(row: Any) -> str | None:
        fields = folded(row)
        return next((t.name for t in tasks if t.recognises_row(fields, options, is_encoder)), None)

    rows = _first_rows(options, lambda row: bool(suggestion(row)))
    fallback = next((task for task in tasks if task.is_default_for(is_encoder)), default)
    return next(filter(None, map(suggestion, rows)), fallback.name)


def _reading_the_rows(
    tasks: list[TaskSpec], options: RunConfig, source: ModelSource
) -> list[TaskSpec]:
    """A model with one output may be a regressor or a reward model, which read other rows."""
    readers = [task.make_encoder(source, options).is_row for task in tasks]
    rows = _first_rows(options, lambda row: any(reads(row) for reads in readers))
    return [task for task, reads in zip(tasks, readers, strict=True) if any(map(reads, rows))]


def _first_rows(options: RunConfig, is_row: Callable[[Any], bool]) -> list[Any]:
    is_training = options.dataset is not None
    first = next(iter(by_name(options.dataset if is_training else options.eval_dataset).values()))
    split = options.dataset_train_split if is_training else options.dataset_test_split
    opener = SourceOpener(
        options.dataset_config,
        options.streaming,
        is_row,
        ignored=options.ignore_columns,
    )
    # Finding where a slice begins may take a pass over the data, and any rows will do here.
    split = split.partition("[")[0]
    with messages.muted():
        rows = list(itertools.islice(opener.open(first, split).rows(), _ROWS_LOOKED_AT))
    return [row.fields for row in rows if isinstance(row.fields, dict)]
