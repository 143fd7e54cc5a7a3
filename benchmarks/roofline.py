"""The share of a micro-batch that memory bandwidth would bound on an H100. It needs no GPU.

python -m benchmarks.roofline
"""

import itertools

from tests.rig import cuda


def main() -> None:
    cuda.start()

    from benchmarks.architectures import llama_8b, qwen_half_b
    from tests.rig.cuda.counting import count_micro_batch

    cases = {"0.5B": (qwen_half_b(), False), "8B with LoRA": (llama_8b(), True)}
    print("| Model | Kernels | Products, ms | Memory-bound, ms | Share | Most of it, in ms |")
    print("|---" * 6 + "|")
    for (name, case), kernels in itertools.product(cases.items(), ("compiled", "fused")):
        counts = count_micro_batch(*case, compiled=kernels == "compiled")
        times = [f"{1e3 * part.total():.1f}" for part in (counts.products, counts.memory_bound)]
        top = ", ".join(f"{op} {1e3 * time:.1f}" for op, time in counts.memory_bound.most_common(8))
        print(
            "|", " | ".join([name, kernels, *times, f"{counts.memory_bound_share:.1%}", top]), "|"
        )


if __name__ == "__main__":
    main()
