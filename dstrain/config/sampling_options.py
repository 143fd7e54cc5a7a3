"""What the sampling options ask for, and which of them contradict each other."""

from collections.abc import Iterator

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError

FILTERS = ("temperature", "top_p", "top_k")
SAMPLING = ("do_sample", *FILTERS)


def asks_to_sample(options: RunConfig) -> bool | None:
    """Return whether the options ask for sampling, or None if they do not say."""
    if options.do_sample is not None:
        return options.do_sample
    if options.temperature == 0:
        return False
    return True if any(map(options.is_changed, FILTERS)) else None


def check_sampling(options: RunConfig) -> None:
    if problems := list(sampling_problems(options)):
        raise UserError.listing("some options do not fit together", problems)


def sampling_problems(options: RunConfig) -> Iterator[str]:
    if options.do_sample and options.temperature == 0:
        yield "--temperature 0 takes the likeliest token, and --do_sample samples; keep one"
    elif asks_to_sample(options) is False:
        greedy = "--do_sample false" if options.do_sample is False else "--temperature 0"
        for name in filter(options.is_changed, FILTERS):
            if not (name == "temperature" and options.temperature == 0):
                yield f"--{name} is for sampling, which {greedy} turns off; keep one"
