"""The sizes that "auto" stands for in ZeRO's buckets and buffers."""

from pathlib import Path

from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig
from dstrain.config.planning.facts import ModelShape
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.settings import Settings

_PERSISTENCE = (
    f"{ZERO}.stage3_param_persistence_threshold",
    f"{ZERO}.stage3_model_persistence_threshold",
)


def leaves_persistence_open(settings: Settings) -> bool:
    """Whether dstrain may say which weights ZeRO-3 leaves gathered."""
    ds = settings.ds
    return bool(ds and all(ds.literal(path) is None for path in _PERSISTENCE))


def fill_zero_sizes(ds: DSConfig, model: ModelShape, plan: Plan) -> None:
    for path in _PERSISTENCE if plan.tradeoffs.kept_parameters else ():
        ds.fill(path, plan.tradeoffs.kept_parameters, "the weights that fit, left gathered")
    width = model.hidden_size
    swap_folder = str(Path(plan.options.output_dir or ".", "offload"))
    rules = {
        "reduce_bucket_size": (width**2, f"hidden size {width}, squared"),
        "stage3_prefetch_bucket_size": (int(0.9 * width**2), f"0.9 x hidden size {width}, squared"),
        "stage3_param_persistence_threshold": (10 * width, f"10 x hidden size {width}"),
        "allgather_bucket_size": (500_000_000, "DeepSpeed's default"),
        "stage3_max_live_parameters": (1_000_000_000, "DeepSpeed's default"),
        "stage3_max_reuse_distance": (
            16 * width**2,
            f"about a layer: 16 x hidden size {width}, squared",
        ),
        "sub_group_size": (100_000_000, "bounds the optimizer's temporary copy to 400 MB"),
        "stage3_gather_16bit_weights_on_model_save": (False, "dstrain exports without a gather"),
    }
    for key, (value, origin) in rules.items():
        if ds.get(f"{ZERO}.{key}") == AUTO:
            ds.set(f"{ZERO}.{key}", value, origin)
    for what in ("optimizer", "param"):
        if ds.offload_device(what) == "nvme":
            ds.fill(f"{ZERO}.offload_{what}.nvme_path", swap_folder, "inside --output_dir")
    if ds.get("steps_per_print") == AUTO:
        ds.set("steps_per_print", plan.options.logging_steps, "--logging_steps")
