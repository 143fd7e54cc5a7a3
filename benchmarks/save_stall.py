"""How long the loop stands still for a checkpoint: dstrain beside DeepSpeed's `save_checkpoint`.

python -m benchmarks.save_stall
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import MODEL, RANKS, describe_machine, launch, report

REPEATS = 3


def run_rank(folder: Path) -> None:
    import dstrain
    from dstrain.checkpoint.saver import Saver
    from dstrain.workflows.finetune.demo import CHAT_FILE

    stalls: dict[str, list[float]] = {"dstrain": [], "DeepSpeed": []}
    save = Saver.__call__

    def save_both_ways(saver: Saver, progress: Any) -> None:
        def timed(name: str, work: Callable[[], object]) -> None:
            saver.ranks.all_reduce([0])
            started = time.perf_counter()
            work()
            stalls[name].append(time.perf_counter() - started)

        timed("dstrain", lambda: save(saver, progress))
        saver.wait()
        if not progress.stop_requested:
            engine = saver.contents.engines["model"]._engine
            timed("DeepSpeed", lambda: engine.save_checkpoint(folder / "deepspeed"))

    with mock.patch.object(Saver, "__call__", save_both_ways):
        dstrain.train(
            model_name_or_path=MODEL,
            dataset=CHAT_FILE,
            ds_config="zero3",
            global_batch_size=RANKS,
            max_steps=REPEATS + 1,
            save_steps=1,
            output_dir=folder / "dstrain",
        )
    # The last step's save is left out: with no training to go on with, it is waited for.
    report(**{name: seconds[:REPEATS] for name, seconds in stalls.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    if folder := parser.parse_args().folder:
        run_rank(folder)
        return
    print(describe_machine("torch", "deepspeed"))
    print(f"{MODEL}, ZeRO-3 on {RANKS} ranks; seconds that the slower rank stood still")
    with tempfile.TemporaryDirectory() as scratch:
        ranks = launch("benchmarks.save_stall", "--folder", scratch)
    medians = {}
    for name in ("DeepSpeed", "dstrain"):
        stalls = list(map(max, *(rank[name] for rank in ranks)))
        medians[name] = statistics.median(stalls)
        print(f"{name:10}" + "".join(f"{stall:7.2f}" for stall in stalls))
    print(f"dstrain's median is {medians['dstrain'] / medians['DeepSpeed']:.2f} of DeepSpeed's.")


if __name__ == "__main__":
    main()
