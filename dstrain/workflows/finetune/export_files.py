"""Adding to a run's checkpoints all that its export needs of the source model and the data."""

from collections.abc import Iterator
from dataclasses import replace

from dstrain.config.planning.facts import Position
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import MODEL, Entry
from dstrain.data.examples import Example, Preference, unpacked
from dstrain.models.serving import ready_to_serve
from dstrain.models.source_files import source_files
from dstrain.models.source_weights import describe_source
from dstrain.workflows.finetune.inputs import Inputs
from dstrain.workflows.job import Workload

_SAMPLE_SIZE = 64


def ready_to_export(work: Workload, inputs: Inputs, ranks: Ranks) -> Workload:
    """Every rank must call this, though only rank 0 reads and stores these parts."""
    spec, trainee = inputs.spec, work.trainees[MODEL]
    assets, source = work.assets, {}
    with ranks.sync_errors():
        if ranks.is_main:
            files = source_files(spec.source)
            assets = ready_to_serve(work.assets, files, spec, _sample(inputs))
            source = describe_source(spec)

    def frozen() -> Iterator[Entry]:
        yield from trainee.frozen()
        yield ("model", "source"), source

    return replace(work, assets=assets, trainees={MODEL: replace(trainee, frozen=frozen)})


def _sample(inputs: Inputs) -> list[Example]:
    """Return the run's first examples if it trains a language model, on any layout the same."""
    first = next(inputs.corpus.training.draws(Position(), _SAMPLE_SIZE)).examples
    examples = (one.chosen if isinstance(one, Preference) else one for one in unpacked(first))
    return [example for example in examples if isinstance(example, Example)]
