"""Show what would be trained on, and which tokens are learnt. No weights are loaded."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import say

if TYPE_CHECKING:
    from dstrain.data.encoders.base import Encoder
    from dstrain.data.examples import Item
    from dstrain.data.sources import Source

_EXAMPLES_SHOWN = 3
_STREAM_EXAMPLES_COUNTED = 1000


def parser() -> Parser:
    parser = Parser("data", __doc__)
    parser.add_argument(
        "--json", action="store_true", help="A line for each example, in file order."
    )
    parser.add_argument(
        "--num_examples",
        type=count_up_to(limits.COUNT),
        metavar="N",
        help="Examples to show. Default: 3; with --json, all.",
    )
    parser.add_run_options()
    return parser


def run(arguments: Sequence[str]) -> int:
    config, args = parser().parse_run(arguments)
    if config.model_name_or_path is None or config.dataset is None:
        raise UserError("there is nothing to show\nGive --model_name_or_path and --dataset.")
    if args.json:
        _print_json(config, args.num_examples)
    else:
        _show(config, args.num_examples or _EXAMPLES_SHOWN)
    return 0


def _print_json(config: RunConfig, limit: int | None) -> None:
    from dstrain.data.examples import unpacked
    from dstrain.workflows.finetune.inputs import open_model

    stdout = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        _, encoder = open_model(config)
        items = itertools.chain(*(_examples(one, encoder) for one in _open_sources(encoder)[0]))
        examples = (example for item in items for example in unpacked([item]))
        for example in itertools.islice(examples, limit):
            print(json.dumps(example.as_json()), file=stdout)


def _show(config: RunConfig, count: int) -> None:
    from dstrain.data import preview
    from dstrain.data.corpus import tokenised
    from dstrain.workflows.finetune.inputs import open_model

    _, encoder = open_model(config)
    labels: set[str] = set()
    sources, evals = _open_sources(encoder)
    for source in sources:
        if config.streaming:
            head = list(itertools.islice(_examples(source, encoder), _STREAM_EXAMPLES_COUNTED))
            say(f"{source.name}: the first {len(head):,} examples of the stream")
            preview.show(head[:count], list(map(len, head)), encoder.tokenizer)
        else:
            examples = tokenised(source, encoder)
            labels.update(examples.summary.labels)
            first = [examples[index] for index in range(min(count, len(examples)))]
            preview.show(first, examples.lengths(), encoder.tokenizer)
    for source in evals:
        tokenised(source, encoder.knowing(None if config.streaming else labels))


def _open_sources(encoder: "Encoder") -> tuple[list["Source"], list["Source"]]:
    """Return the training and evaluation sources, after the checks that `train` makes."""
    from dstrain.data.corpus import check_options_apply, evaluation_sources, training_sources

    sources, evals = training_sources(encoder), list(evaluation_sources(encoder).values())
    check_options_apply(encoder.options, sources, evals)
    return sources, evals


def _examples(source: "Source", encoder: "Encoder") -> Iterator["Item"]:
    from dstrain.data.corpus import tokenised

    if encoder.options.streaming:
        return (example for row in source.rows() for example in encoder.encode([row]).examples)
    examples = tokenised(source, encoder)
    return (examples[index] for index in range(len(examples)))
