"""What a run's checkpoints store only once: its frozen weights, or where to find them."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from dstrain.checkpoint.base.referring import checksums
from dstrain.checkpoint.hub_weights import refer_to_hub
from dstrain.core.protocols import Entry
from dstrain.engines.base import BaseEngine
from dstrain.models.converters import Conversion
from dstrain.models.quantised.weight import is_packed


def frozen_state(engine: BaseEngine, conversion: Conversion, described: Any) -> Iterator[Entry]:
    """Yield the entries. Weights on the hub, and any quantised base, are only referred to."""
    source, options = conversion.spec.source, conversion.spec.options
    # Other weights than the files' may have been loaded, but never into a quantised base.
    is_as_in_files = source.quantisation or not options.load_weights_from
    referred: set[str] = set()
    if conversion.base and conversion.adapter and is_as_in_files:
        yield ("model", "base"), (base := _describe_base(engine, conversion))
        packed = {name for name in engine.frozen if is_packed(name)}
        referred = packed | base["weights"].keys()
    elif engine.frozen and source.commit and is_as_in_files and not source.is_streamed:
        names, prefix = engine.frozen.keys() - conversion.new, str(engine.model.base_model_prefix)
        files = source.fetch_weights()
        on_hub = refer_to_hub(source.base, source.commit, files, sorted(names), prefix)
        yield ("model", "pinned"), on_hub
        referred = set(on_hub["keys"])
    if conversion.adapter:
        yield ("model", "adapter"), conversion.adapter
    yield from engine.frozen_state(without=referred)
    yield ("model", "source"), described


def _describe_base(engine: BaseEngine, conversion: Conversion) -> dict[str, Any]:
    source, loaded = conversion.spec.source, conversion.base
    assert loaded is not None
    unchanged = {*engine.frozen, *loaded["transposed"]} - conversion.new
    return {
        "model": source.location,
        "commit": source.commit,
        "files": checksums(source.weight_files()),
        "stored_as": source.stored_as,
        "quantisation": source.quantisation and asdict(source.quantisation),
        "weights": {name: key for name, key in loaded["weights"].items() if name in unchanged},
        "transposed": loaded["transposed"],
    }
