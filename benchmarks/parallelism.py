"""What sequence parallelism saves on a long example, and expert parallelism on the network.

python -m benchmarks.parallelism [--part sequence] [--tokens 32768]
"""

import argparse
import ctypes
import json
import os
import random
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import transformers

import dstrain
from benchmarks.architectures import small_moe
from benchmarks.harness import describe_machine
from tests.rig import tiny

_MIB = 2**20
_VOCABULARY = 101


def allocated_bytes() -> int:
    """Return the bytes that glibc has handed out and not got back, whatever its fragmentation."""

    class MallocInfo(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    (mallinfo2 := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


class Meter(dstrain.Callback):
    """This measures the last step: its seconds, the loopback's bytes, and the growth of memory."""

    def on_start(self, progress: dstrain.Progress) -> None:
        self._resident = psutil.Process().memory_info().rss
        self._marks, allocated = [self._mark()], allocated_bytes()
        engine: Any = progress.engines["model"]
        backward = engine.backward

        def counting(loss: Any) -> None:
            self.activations = allocated_bytes() - allocated
            backward(loss)

        engine.backward = counting

    def on_step(self, progress: dstrain.Progress) -> None:
        self._marks.append(self._mark())
        self.seconds, self.sent = (b - a for a, b in zip(*self._marks[-2:], strict=True))
        self.growth = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self._resident

    def _mark(self) -> tuple[float, float]:
        return time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure(options: dict[str, Any]) -> tuple[float, ...]:
    loss = dstrain.train(**options, callbacks=[meter := Meter()]).metrics["loss"]
    return meter.seconds, meter.sent / _MIB, meter.activations / _MIB, meter.growth / _MIB, loss


def run(job: dict[str, Any], ranks: int, **options: Any) -> list[float]:
    """Return the largest of the ranks' figures."""
    with tempfile.TemporaryDirectory() as folder:
        figures = dstrain.spawn(measure, ranks, [job | options | {"output_dir": folder}])
    return list(map(max, zip(*figures, strict=True)))


def random_job(config: Any, rows: int, tokens: int, folder: Path) -> dict[str, Any]:
    draw = random.Random(0)
    texts = (" ".join(f"w{draw.randrange(90)}" for _ in range(tokens - 1)) for _ in range(rows))
    file = folder / "rows.jsonl"
    file.write_text("\n".join(json.dumps({"prompt": "", "completion": text}) for text in texts))
    job = {"model_name_or_path": tiny.save_model(folder / "model", config), "dataset": file}
    return job | {"global_batch_size": rows, "max_length": tokens, "precision": "fp32"}


def sequence(tokens: int, folder: Path) -> list[str]:
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": tokens}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, **sizes, **heads)
    job = random_job(config, 1, tokens, folder) | {"max_steps": 1}
    lines = [f"| {tokens:,} tokens | Seconds a step | Activations, MiB | Peak growth, MiB | Loss |"]
    lines.append("|---|---|---|---|---|")
    for ranks in (1, 2):
        seconds, _, held, growth, loss = run(job, ranks, sequence_parallel_size=ranks)
        lines.append(
            f"| {ranks} rank(s) | {seconds:.1f} | {held:,.0f} | {growth:,.0f} | {loss:.6f} |"
        )
    return lines


def expert(tokens: int, folder: Path) -> list[str]:
    job = random_job(small_moe(_VOCABULARY), 2, tokens, folder) | {"max_steps": 3}
    lines = [f"| {tokens:,} tokens a rank | MiB sent a step | Seconds a step | Loss |"]
    lines.append("|---|---|---|---|")
    for title, size in (("ZeRO-3", 1), ("ZeRO-3, expert parallel", 2)):
        seconds, sent, _, _, loss = run(job, 2, ds_config="zero3", expert_parallel_size=size)
        lines.append(f"| {title} | {sent:,.0f} | {seconds:.2f} | {loss:.6f} |")
    return lines


def main() -> None:
    parts = {"sequence": (sequence, 32_768), "expert": (expert, 512)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="Default: both.")
    parser.add_argument("--tokens", type=int, help="The length of an example.")
    args, lines = parser.parse_args(), []
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in [args.part] if args.part else parts:
        part, tokens = parts[name]
        with tempfile.TemporaryDirectory() as folder:
            lines += ["", *part(args.tokens or tokens, Path(folder))]
    print(describe_machine("torch", "deepspeed", "transformers"), *lines, sep="\n")


if __name__ == "__main__":
    main()
