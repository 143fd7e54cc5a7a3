"""Once sizes are known, the resolver makes a plan and fills in the config's "auto" values."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dstrain.config.ds.adoption import TRUE_BATCH_KEY, disagreement
from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig, leaves
from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.batch import split_batch
from dstrain.config.planning.facts import ModelShape
from dstrain.config.planning.parallel_config import fill_parallelism
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan, Sharding, Tradeoffs
from dstrain.config.planning.settings import Settings
from dstrain.config.schedule_kinds import SCHEDULES
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError

# DeepSpeed itself understands "auto" at these keys.
DEEPSPEEDS_OWN_AUTO = (
    "data_types.keep_in_fp32_modules",
    "pipeline.stages",
    *(f"expert_parallel.{key}" for key in ("score_apply", "combine_impl", "row_weighting_impl")),
    *(f"expert_parallel.{key}" for key in ("score_func", "top_k", "routed_scaling_factor")),
)
_PERSISTENCE = [f"{ZERO}.stage3_{what}_persistence_threshold" for what in ("param", "model")]


def resolve(plan_inputs: PlanInputs, micro_size: int, tradeoffs: Tradeoffs) -> Plan:
    """Return the plan for one layout, without reading files or changing the arguments."""
    settings, model = plan_inputs.settings, plan_inputs.model
    options, steps = settings.options, plan_inputs.total_steps
    global_size, batch_origin = plan_inputs.global_batch
    mesh, completions = plan_inputs.mesh, plan_inputs.data.completions
    plan = Plan(
        options=options,
        backend=settings.backend,
        precision=settings.precision,
        mesh=mesh,
        batch=split_batch(global_size, micro_size, settings, mesh.data.size, completions),
        total_steps=steps,
        warmup_steps=options.warmup_steps or math.ceil(steps * options.warmup_ratio),
        ds=None,
        notices=settings.notices,
        tradeoffs=tradeoffs,
        is_users_module=plan_inputs.is_users_module,
    )
    if settings.ds is None:
        return plan

    ds = settings.ds.copy()
    ds.notices = []
    _fill_batch(ds, plan, settings, batch_origin)
    _fill_precision(ds, plan, settings)
    _fill_optimizer(ds, plan, settings)
    _fill_scheduler(ds, plan, settings)
    fill_parallelism(ds, plan, plan_inputs)
    _fit_to_quantised(ds, plan, plan_inputs)
    fill_zero_sizes(ds, model, plan)
    _set_engine_requirements(ds, plan)
    _drop_remaining_auto(ds)
    notices = (*plan.notices, *ds.notices)
    return replace(plan, ds=ds, sharding=Sharding.of(ds, plan.backend), notices=notices)


def _fill_batch(ds: DSConfig, plan: Plan, settings: Settings, origin: str) -> None:
    batch, size = plan.batch, plan.batch.global_size
    ds.pop("dstrain")
    capacity = batch.micro_size * batch.accumulation * plan.mesh.world_size
    if capacity != size:
        ds.set(TRUE_BATCH_KEY, size, origin)
        origin = f"DeepSpeed needs the product of the next two; a step still has {size}"
    ds.rewrite("train_batch_size", capacity, origin)
    micro_origin = settings.origins.get("per_device_train_batch_size", "chosen to fit")
    ds.fill("train_micro_batch_size_per_gpu", batch.micro_size, micro_origin)
    ds.rewrite("gradient_accumulation_steps", batch.accumulation, "enough for the global batch")


def _fill_precision(ds: DSConfig, plan: Plan, settings: Settings) -> None:
    origin = settings.origins.get("precision", "what suits this machine")
    autocast = ds.literal("torch_autocast.enabled")
    for name in ("bf16", "fp16"):
        ds.fill(f"{name}.enabled", plan.precision == name and not autocast, origin)
    if autocast:
        ds.fill("torch_autocast.dtype", "bfloat16", origin)
    elif ds.get("torch_autocast"):
        ds.fill("torch_autocast.enabled", False, "bf16.enabled and fp16.enabled need none")
    if ds.get("bf16.enabled") and ds.stage:
        ds.fill("data_types.grad_accum_dtype", "fp32", "so that the split changes no sum")

    weights = next((name for name in ("bf16", "fp16") if ds.get(f"{name}.enabled")), "fp32")
    spellings = {"bf16": "bf16 bfloat16", "fp16": "fp16 float16 half", "fp32": "fp32 float32 float"}
    dtype = ds.literal("data_types.param_dtype")
    if dtype is not None and dtype not in spellings[weights].split():
        raise disagreement(ds, [f"data_types.param_dtype is {dtype}, but weights are {weights}"])


def _fill_optimizer(ds: DSConfig, plan: Plan, settings: Settings) -> None:
    options = plan.options
    ds.fill("gradient_clipping", options.max_grad_norm, settings.origin("max_grad_norm"))
    if ds.get("optimizer") is None:
        return
    ds.fill("optimizer.type", OPTIMIZERS[options.optim].title, settings.origin("optim"))
    if options.optim == "adam":
        ds.fill("optimizer.params.adam_w_mode", False, settings.origin("optim"))
    if options.adam_beta1 is not None:
        betas = [options.adam_beta1, options.adam_beta2]
        if ds.get("optimizer.params.betas") != betas:
            origin = " and ".join(map(settings.origin, ("adam_beta1", "adam_beta2")))
            ds.set("optimizer.params.betas", betas, origin)
    linked = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
    for key, option in linked.items():
        if (value := getattr(options, option)) is not None:
            _set_typed(ds, f"optimizer.params.{key}", value, settings.origin(option))
    for key, value in options.optim_args.items():
        _set_typed(ds, f"optimizer.params.{key}", value, "--optim_args")


def _fill_scheduler(ds: DSConfig, plan: Plan, settings: Settings) -> None:
    if ds.get("scheduler") is None:
        return
    options = plan.options
    kind = SCHEDULES[options.lr_scheduler_type]
    ds.fill("scheduler.type", options.lr_scheduler_type, settings.origin("lr_scheduler_type"))
    # DeepSpeed's schedules refuse a warm-up of 0.
    warmup = max(1, plan.warmup_steps) if kind.from_deepspeed else plan.warmup_steps
    if conflicts := list(_step_conflicts(ds, plan, warmup)):
        raise disagreement(ds, conflicts)
    warmup_origin = settings.origin("warmup_ratio" if options.warmup_ratio else "warmup_steps")
    values = {
        kind.peak_key: (options.learning_rate, settings.origin("learning_rate")),
        kind.warmup_key: (warmup, warmup_origin),
        kind.total_key: (plan.total_steps, "the length of the run"),
    }
    values |= {key: (x, "--lr_scheduler_kwargs") for key, x in options.lr_scheduler_kwargs.items()}
    if ds.get("scheduler.params.warmup_min_lr") == AUTO:
        values.setdefault("warmup_min_lr", (0, "warm-up starts from 0"))
    if options.lr_scheduler_type == "OneCycle":
        values.setdefault("cycle_min_lr", (options.learning_rate / 10, "a tenth of the peak"))
    for key, (value, origin) in values.items():
        if key:
            _set_typed(ds, f"scheduler.params.{key}", value, origin)


def _step_conflicts(ds: DSConfig, plan: Plan, warmup: int) -> Iterator[str]:
    kind = SCHEDULES[plan.options.lr_scheduler_type]
    expected = {
        kind.total_key: (plan.total_steps, "--num_train_epochs"),
        kind.warmup_key: (warmup, "--warmup_ratio"),
    }
    for key, (steps, flag) in expected.items():
        written = parse_scalar(ds.literal(f"scheduler.params.{key}"))
        if key and written not in (None, steps) and (written, steps) not in ((0, 1), (1, 0)):
            yield f"scheduler.params.{key} is {written}, but {flag} comes to {steps} steps"


def _set_typed(ds: DSConfig, path: str, value: object, origin: str) -> None:
    """Set a key of a `params` section to the value that will be used, in its proper type."""
    written = ds.literal(path)
    if parse_scalar(written) != value:
        ds.rewrite(path, value, origin)
    elif type(written) is not type(value):
        ds.set(path, value, ds.name)


def _set_engine_requirements(ds: DSConfig, plan: Plan) -> None:
    """Set the keys that dstrain's training loop depends on. None changes the result."""
    if plan.backend != "deepspeed":
        return

    def turn_off(path: str, reason: str) -> None:
        if ds.literal(path):
            ds.rewrite(path, False, reason)

    varying = "the number of micro-batches varies from step to step"
    ds.rewrite("managed_gradient_accumulation", False, varying)
    ds.rewrite("zero_allow_untested_optimizer", True, "dstrain has checked the optimizer")
    ds.rewrite("zero_force_ds_cpu_optimizer", False, "dstrain picks the optimizer's kernel")
    ds.rewrite("timers.throughput.enabled", False, "it would wait for the GPU at every pass")
    turn_off("prescale_gradients", "ZeRO scales gradients as it reduces them")
    for key in ("pipeline_read", "pipeline_write"):
        turn_off(f"{ZERO}.offload_optimizer.{key}", "saving swaps in a group at a time")
    if ds.stage == 1:
        turn_off(f"{ZERO}.overlap_comm", f"stage 1 cannot overlap when {varying}")
    if plan.mesh.sharding.size % (ds.literal(f"{ZERO}.zero_hpz_partition_size") or 1):
        ds.rewrite(f"{ZERO}.zero_hpz_partition_size", 1, "it must divide the number of ranks")
    if quantised := quantised_collectives(ds):
        ds.note(f"{' and '.join(quantised)}: int8 messages make results depend on the layout")


def _fit_to_quantised(ds: DSConfig, plan: Plan, plan_inputs: PlanInputs) -> None:
    """Refuse what DeepSpeed cannot do with tensors of bytes, and keep a quantised base sharded."""
    if plan.backend != "deepspeed":
        return
    if OPTIMIZERS[plan.options.optim].is_8bit and ds.offload_device("optimizer") == "nvme":
        raise UserError(
            f"{ds.name}: DeepSpeed cannot offload the state of --optim adamw_8bit to NVMe\n"
            'Offload it to "cpu", or use --optim adamw.'
        )
    weights = plan_inputs.footprint.weights
    if not (weights.quantised.total and ds.stage == 3):
        return
    unusable = [path for path in quantised_collectives(ds) if path.endswith("weights")]
    unusable += ["offload_param to nvme"] * (ds.offload_device("param") == "nvme")
    if unusable:
        raise UserError(
            f"{ds.name}: DeepSpeed cannot apply {' and '.join(unusable)} to a quantised model\n"
            "Remove that from the config, or train on the unquantised model."
        )
    if plan.tradeoffs.kept_parameters:
        each, total = _PERSISTENCE
        largest = min(weights.largest_trained, weights.quantised.smallest_bytes - 1)
        ds.fill(each, largest, "the adapter is left gathered, but no quantised weight")
        ds.fill(total, weights.total, "no limit")
    layer = round(16 * plan_inputs.model.hidden_size**2 * weights.quantised.bytes_per_weight)
    reuse = (layer, "about a quantised layer, which activation checkpointing runs again")
    reuse = reuse if plan.tradeoffs.checkpointed_layers else (0, "a quantised base stays sharded")
    ds.fill(f"{ZERO}.stage3_max_reuse_distance", *reuse)
    live = reuse[0] + layer // 2
    ds.fill(
        f"{ZERO}.stage3_max_live_parameters", live, "bounds the prefetching of a quantised base"
    )


def quantised_collectives(ds: DSConfig) -> list[str]:
    kinds = ("weights", "nontrainable_weights", "gradients")
    return [path for kind in kinds if ds.literal(path := f"{ZERO}.zero_quantized_{kind}")]


def _drop_remaining_auto(ds: DSConfig) -> None:
    for path, value in list(leaves(ds.tree)):
        if path in DEEPSPEEDS_OWN_AUTO:
            continue
        if value == AUTO:
            ds.pop(path)
            ds.origins[path] = 'left out: "auto" here is the default, or does not apply'
        elif isinstance(value, list) and AUTO in value:
            raise UserError(f'{ds.name}: {path} holds "auto", which has no rule\nWrite it out.')


def leaves_persistence_open(settings: Settings) -> bool:
    """Return whether dstrain may choose which weights ZeRO-3 leaves gathered."""
    ds = settings.ds
    return bool(ds and all(ds.literal(path) is None for path in _PERSISTENCE))


def fill_zero_sizes(ds: DSConfig, model: ModelShape, plan: Plan) -> None:
    if kept := plan.tradeoffs.kept_parameters:
        for path in _PERSISTENCE:
            ds.fill(path, kept, "the weights that fit, left gathered")
    width, squared = model.hidden_size, f"hidden size {model.hidden_size}, squared"
    swap_folder = str(Path(plan.options.output_dir or ".", "offload"))
    rules = {
        "reduce_bucket_size": (width**2, squared),
        "stage3_prefetch_bucket_size": (int(0.9 * width**2), f"0.9 x {squared}"),
        "stage3_param_persistence_threshold": (10 * width, f"10 x hidden size {width}"),
        "allgather_bucket_size": (500_000_000, "DeepSpeed's default"),
        # DeepSpeed prefetches another bucket at every module, until this many are gathered.
        "stage3_max_live_parameters": (32 * width**2, f"about two layers: 32 x {squared}"),
        "stage3_max_reuse_distance": (16 * width**2, f"about a layer: 16 x {squared}"),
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
        ds.set("steps_per_print", plan.every(plan.options.logging_steps), "--logging_steps")
