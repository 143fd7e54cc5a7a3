"""This fills in the sections of a DeepSpeed config that turn on AutoTP and AutoEP."""

from dstrain.config.ds.ds_config import ZERO, DSConfig
from dstrain.config.planning.parallelism import Splitting
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.core.errors import UserError

_FROM_THE_MODEL = "the model's layers, by transformers' plan"


def fill_parallelism(ds: DSConfig, plan: Plan, plan_inputs: PlanInputs) -> None:
    if ds.pop("sequence_parallel_size") is not None:
        ds.origins["sequence_parallel_size"] = "left out: dstrain splits the sequence itself"
    for axis, fill in (("tensor", _fill_tensor), ("expert", _fill_expert)):
        if (size := getattr(plan.mesh, axis).size) > 1:
            origin = plan_inputs.settings.origins.get(f"{axis}_parallel_size", "chosen to fit")
            fill(ds, size, origin, plan_inputs.splitting)
        else:
            ds.pop(f"{axis}_parallel")
    if plan.mesh.expert.size > 1:
        is_grouped = plan_inputs.machine.device == "cuda" and plan.precision == "bf16"
        ds.fill("expert_parallel.use_grouped_mm", is_grouped, "torch has it for bf16 on a GPU")
    if plan.mesh.splits_weights:
        _check_runnable(ds, plan, plan_inputs.splitting)


def _fill_tensor(ds: DSConfig, size: int, origin: str, splitting: Splitting) -> None:
    ds.fill("tensor_parallel.autotp_size", size, origin)
    for key in ("vocab_parallel_lm_head", "vocab_parallel_embedding"):
        ds.rewrite(f"tensor_parallel.{key}", False, "the chunked loss needs the whole vocabulary")
    specs: list[dict[str, object]] = []
    for style in ("column", "row", "summed"):
        summed = {"partition_type": "skip", "grad_allreduce": True}
        how = summed if style == "summed" else {"partition_type": style}
        if patterns := [one for one, own in splitting.tensor_rules.items() if own == style]:
            specs.append({"patterns": patterns, **how})
    ds.drop("tensor_parallel.preset_model", f"dstrain splits {_FROM_THE_MODEL}")
    ds.rewrite("tensor_parallel.partition_config.use_default_specs", False, _FROM_THE_MODEL)
    ds.rewrite("tensor_parallel.partition_config.layer_specs", specs, _FROM_THE_MODEL)


def _fill_expert(ds: DSConfig, size: int, origin: str, splitting: Splitting) -> None:
    ds.rewrite("expert_parallel.enabled", True, origin)
    ds.fill("expert_parallel.autoep_size", size, origin)
    ds.rewrite(
        "expert_parallel.moe_layer_pattern", splitting.expert_blocks, "the model's MoE blocks"
    )


def _check_runnable(ds: DSConfig, plan: Plan, splitting: Splitting) -> None:
    if splitting.needs_stage_3(plan.mesh) and ds.stage < 3:
        raise UserError(
            f"DeepSpeed's stage {ds.stage} cannot run frozen experts with {plan.mesh}\n"
            "Pass --ds_config zero3, or leave --expert_parallel_size out."
        )
    unusable = ["NVMe offload"] * ("nvme" in map(ds.offload_device, ("optimizer", "param")))
    keys = ["zero_quantized_gradients", "zero_quantized_weights"]
    keys += ["round_robin_gradients"] * (plan.mesh.expert.size > 1)
    unusable += [key for key in keys if ds.literal(f"{ZERO}.{key}")]
    unusable += ["zero_hpz_partition_size"] * (
        (ds.literal(f"{ZERO}.zero_hpz_partition_size") or 1) > 1
    )
    if unusable:
        raise UserError(
            f"{ds.name}: {' and '.join(unusable)} cannot be combined with {plan.mesh}\n"
            "Remove that from the config, or leave the parallelism out."
        )
