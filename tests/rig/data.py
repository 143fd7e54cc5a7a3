"""Reading data in this process, as a run would."""

import itertools

from dstrain import RunConfig
from dstrain.config.planning.facts import Position
from dstrain.data.corpus import open_corpus
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.examples import IGNORED
from tests.rig import tiny

PLAIN_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
BYTES = tiny.byte_tokenizer(chat_template=PLAIN_TEMPLATE)


def corpus(dataset, tokenizer=BYTES, max_length=4096, **options):
    config = RunConfig(dataset=dataset, **{"shuffle": False} | options)
    return open_corpus(LanguageEncoder(tokenizer, config, max_length, len(tokenizer)))


def shown(example, tokenizer=BYTES):
    """An example's text, with its trained parts in square brackets."""
    tokens = zip(example.input_ids, example.labels != IGNORED, strict=True)
    runs = [
        (trained, tokenizer.decode([int(token) for token, _ in run]))
        for trained, run in itertools.groupby(tokens, lambda pair: pair[1])
    ]
    return "".join(f"[{text}]" if trained else text for trained, text in runs)


def first_epoch(dataset, tokenizer=BYTES, **options):
    draw = next(corpus(dataset, tokenizer, **options).training.draws(Position(), 10**6))
    return [shown(example, tokenizer) for example in draw.examples]
