"""What a rank holds of a 4-bit base, while it loads and after a forward pass.

python -m benchmarks.qlora_sharding --gsm8k path/to/train.jsonl
"""

import argparse
import resource
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import dstrain
from dstrain.models.loading import ModelLoader

_MIB = 2**20


class Holdings(dstrain.Callback):
    """This counts the bytes of the frozen weights, sharded or gathered, as backward starts."""

    most = 0

    def on_start(self, progress: dstrain.Progress) -> None:
        engine: Any = progress.engines["model"]
        backward = engine.backward

        def counting(loss: Any) -> None:
            weights = list(engine.frozen.values())
            tensors = weights + [one.ds_tensor for one in weights if hasattr(one, "ds_tensor")]
            self.most = max(self.most, sum(one.nbytes for one in tensors))
            backward(loss)

        engine.backward = counting


def measure(options: dict[str, Any]) -> tuple[int, int]:
    """Return by how much loading raised this rank's peak resident size, and what it held later."""
    import bitsandbytes  # noqa: F401 - the libraries are not part of the model
    import peft  # noqa: F401

    load, growth, holdings = ModelLoader.__call__, [], Holdings()

    def loading(*arguments: Any) -> Any:
        before, loaded = psutil.Process().memory_info().rss, load(*arguments)
        growth.append(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
        return loaded

    with mock.patch.object(ModelLoader, "__call__", loading):
        dstrain.train(**options, callbacks=[holdings])
    return growth[0], holdings.most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of question and answer")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    args, lines = parser.parse_args(), []
    rows = {"dataset": args.gsm8k, "prompt_column": "question", "completion_column": "answer"}
    job = rows | {"model_name_or_path": args.model, "use_peft": True, "load_in_4bit": True}
    job |= {"max_samples": 8, "max_length": 96, "global_batch_size": 2, "max_steps": 3}
    for title, ranks, config in (("One process", 1, None), ("ZeRO-3, two ranks", 2, "zero3")):
        with tempfile.TemporaryDirectory() as folder:
            options = job | {"ds_config": config, "output_dir": folder}
            loading, held = map(max, zip(*dstrain.spawn(measure, ranks, [options]), strict=True))
        lines.append(f"| {title} | {loading / _MIB:.0f} | {held / _MIB:.0f} |")
    print(f"\n| {args.model} | Peak of loading, MiB | Base weights after forward, MiB |")
    print("|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
