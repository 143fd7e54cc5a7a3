"""Check that a server gives the model the tokens that it trained on, and sees its EOS token."""

import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from dstrain.checkpoint.adapter import ADAPTER_CONFIG
from dstrain.config.planning.facts import Position
from dstrain.core.errors import UserError, first_line
from dstrain.data.chat import shared_length
from dstrain.data.corpus import Corpus, training_sources
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED, Example, Turns
from dstrain.data.images.references import with_own_tokens
from dstrain.models.tasks.task_spec import task_named
from dstrain.workflows.check.findings import Finding

_ROWS = 64  # This many are taken from each source.
_EXAMPLES = 256
_UNCUT = 10**7
_TOKENS_SHOWN = 6
_MOST_UNSTOPPED, _MOST_CUT = 0.1, 0.5


def judge_tokens(
    corpus: Corpus, assets: Mapping[str, bytes], folder: Path, trusted: bool
) -> list[Finding]:
    """Check the chat template and the EOS token in `assets`, the files of the export."""
    for name, content in assets.items():
        if name != ADAPTER_CONFIG:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    try:
        served = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # Whatever keeps it from loading is the finding.
        return [Finding("template", "FAIL", f"the tokenizer does not reload: {first_line(error)}")]
    own = json.loads(assets.get("generation_config.json", "{}")).get("eos_token_id")
    stops = {served.eos_token_id, *(own if isinstance(own, list) else [own])} - {None}
    examples = next(corpus.training.draws(Position(), _EXAMPLES)).examples
    return [
        _judge_prompts(corpus.encoder, served),
        _judge_stops(examples, stops, served, corpus.encoder.max_length),
    ]


def _judge_prompts(encoder: Encoder, served: Any) -> Finding:
    """Check that each example starts with the prompt that the exported tokenizer makes."""
    if task_named(str(encoder.options.task)).is_decoder:
        encoder = replace(encoder, max_length=_UNCUT)
    own_prompter, count = replace(encoder, is_predicting=True), 0
    prompter = replace(own_prompter, tokenizer=served)
    for source in training_sources(encoder):
        for row in itertools.islice(source.rows(), _ROWS):
            try:
                examples, own = (one.encode([row]).examples for one in (encoder, own_prompter))
            except UserError:  # A piece of a text file is no prompt.
                continue
            try:
                queries = prompter.encode([row]).examples
            except UserError:
                queries = []
            if own and not queries:
                cause = "the exported tokenizer cannot make a prompt of it. See its chat template."
                return Finding("template", "FAIL", f"{row.place}: {cause}")
            for example, query in zip(examples, queries, strict=False):
                if isinstance(example, Turns):
                    example = _answering(example, *own)
                if example.sequences and not _has_reply(example := example.sequences[0], query):
                    continue
                if fault := _prompt_fault(example, query, served, _advice(encoder)):
                    return Finding("template", "FAIL", f"{row.place}: {fault}")
                count += 1
    if not count:
        return Finding("template", "n/a", "plain text has no prompts")
    return Finding("template", "pass", f"{count} rows are trained on the tokens that are served")


def _answering(turns: Turns, prompt: Any) -> Example:
    """Return the last example, or the prompt if the row ends with a turn that is not trained."""
    last = turns.examples[-1]
    is_answer = shared_length(_input(last), _input(prompt)) >= len(prompt) - 1
    return last if is_answer else prompt


def _advice(encoder: Encoder) -> str:
    if "train_on" in encoder.row_options and encoder.options.train_on != "each_turn":
        return "Pass --train_on each_turn, which trains a turn after the prompt that asks for it."
    return "Write the rows as the template serves them, or set --chat_template_path."


def _has_reply(example: Example, query: Any) -> bool:
    """Return False for plain text, and for a conversation that ends with the user."""
    is_text = bool((example.labels != IGNORED).all()) and len(example) <= len(query) + 1
    return not is_text and shared_length(_input(example), _input(query)) < len(example)


def _prompt_fault(example: Any, query: Any, tokenizer: Any, advice: str) -> str | None:
    trained, asked = _input(example), _input(query)
    shared, decode = shared_length(trained, asked), tokenizer.decode
    # The prompt's last token may merge with the reply's first, as a trailing space does.
    is_merged = shared >= len(asked) - 1 and decode(trained).startswith(decode(asked))
    if shared < len(asked) and not is_merged:
        ours, theirs = (decode(ids[shared : shared + _TOKENS_SHOWN]) for ids in (trained, asked))
        return (
            f"from token {shared + 1}, training has {ours!r} where a served prompt has {theirs!r}. "
            + advice
        )
    is_target = example.labels[shared:] != IGNORED if example.sequences else np.ones(1)
    if is_target.any() and not is_target[0]:
        start = decode(trained[shared : shared + int(is_target.argmax())])
        return f"the reply's start, {start!r}, is not trained. Look at `dstrain data`."
    return None


def _input(example: Any) -> list[int]:
    return list(with_own_tokens(example.to_arrays()[0], example.images).tolist())


def _judge_stops(
    examples: Sequence[Any], stops: Collection[int], tokenizer: Any, max_length: int
) -> Finding:
    name = "stop token"
    if not examples[0].replies:
        return Finding(name, "n/a", "a classifier writes no text")
    rows = [row for example in examples for row in example.replies]
    is_all_trained = all((row.labels[1:] != IGNORED).all() for row in rows)
    is_text = len(examples[0].sequences) == 1 and is_all_trained
    longest = max(map(len, rows))
    blocks = (len(row) == longest and row.labels[-1] not in stops for row in rows)
    if is_text and sum(blocks) > len(rows) / 2:
        return Finding(name, "n/a", "plain text in blocks has no replies to end")
    ends = Counter(end for row in rows for end in _endings(row, stops, max_length))
    total = ends.total()
    stopped, cut = ends.pop(("stop", 0), 0), ends.pop(("cut", 0), 0)
    shown = " or ".join(tokenizer.convert_ids_to_tokens(sorted(stops))) or "no token"
    fault = None
    if ends.total() > _MOST_UNSTOPPED * (total - cut):
        ((kind, token), _), *_ = ends.most_common()
        cause = _cause(kind, token, shown, tokenizer)
        fault = f"the stop token is not trained in {ends.total()} of {total} replies: {cause}"
    elif cut > _MOST_CUT * total and not is_text:
        fault = (
            f"the stop token is not trained in {cut} of {total} replies: they are cut off at "
            f"{max_length} tokens. Raise --max_length, or pass --truncation_mode drop."
        )
    return Finding.of(name, f"{stopped} of {total} replies are trained to end in {shown}", fault)


def _cause(kind: str, token: int, shown: str, tokenizer: Any) -> str:
    if kind == "masked":
        return f"{shown} follows the reply, but its label is masked. Look at `dstrain data`."
    if token in tokenizer.added_tokens_decoder:
        return (
            f"they end in {tokenizer.convert_ids_to_tokens(token)}, but a server stops only at "
            f"{shown}. End the rows in that token, or write them as conversations."
        )
    return f"they do not end in {shown}. Add it to the rows, or set --chat_template_path."


def _endings(row: Example, stops: Collection[int], max_length: int) -> Iterator[tuple[str, int]]:
    """Yield how each span of targets ends. A template's newline may be trained after the EOS."""
    edges = np.flatnonzero(np.diff(row.labels != IGNORED, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        if any(token in stops for token in row.labels[max(start, end - 3) : end].tolist()):
            yield "stop", 0
        elif end == len(row) >= max_length:
            yield "cut", 0
        elif any(token in stops for token in row.input_ids[end : end + 2].tolist()):
            yield "masked", 0
        else:
            yield "other", int(row.labels[end - 1])
