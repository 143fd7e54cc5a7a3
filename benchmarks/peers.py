"""Setting up the peers that run on accelerate."""

# The ZeRO-3 config of the transformers documentation.
TRL_ZERO3 = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
}


def let_accelerate_see_cpu_ranks() -> None:
    """Without a GPU, accelerate takes several DeepSpeed ranks for one process."""
    import accelerate
    import torch

    if not torch.cuda.is_available():
        ranks = ("gloo", accelerate.DistributedType.MULTI_CPU)
        accelerate.PartialState._prepare_backend = lambda *_, **__: ranks
