"""The second half of resolving: sizes in, a plan and a DeepSpeed config without "auto" out."""

import math
from collections.abc import Iterator
from dataclasses import replace

from dstrain.config.ds.adoption import TRUE_BATCH_KEY, disagreement
from dstrain.config.ds.ds_config import AUTO, ZERO, Document, leaves
from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.batch import split_batch
from dstrain.config.planning.plan_inputs import Question
from dstrain.config.planning.run_plan import Plan, Tradeoffs
from dstrain.config.planning.settings import Settings
from dstrain.config.planning.zero_sizes import fill_zero_sizes
from dstrain.config.schedule_kinds import SCHEDULES
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError

# Where "auto" is a value that DeepSpeed itself understands.
DEEPSPEEDS_OWN_AUTO = (
    "data_types.keep_in_fp32_modules",
    "pipeline.stages",
    *(f"expert_parallel.{key}" for key in ("score_apply", "combine_impl", "row_weighting_impl")),
    *(f"expert_parallel.{key}" for key in ("score_func", "top_k", "routed_scaling_factor")),
)


def resolve(question: Question, micro_size: int, tradeoffs: Tradeoffs) -> Plan:
    """The plan of one layout. Pure: it reads no file, starts no process, changes no argument."""
    settings, model = question.settings, question.model
    options, steps = settings.options, question.total_steps
    global_size, batch_origin = question.global_batch
    plan = Plan(
        options=options,
        backend=settings.backend,
        precision=settings.precision,
        batch=split_batch(global_size, micro_size, settings, question.machine.world_size),
        total_steps=steps,
        warmup_steps=options.warmup_steps or math.ceil(steps * options.warmup_ratio),
        document=None,
        notices=settings.notices,
        tradeoffs=tradeoffs,
    )
    if settings.document is None:
        return plan

    document = settings.document.copy()
    document.notices = []
    _fill_batch(document, plan, settings, batch_origin)
    _fill_precision(document, plan, settings)
    _fill_optimizer(document, plan, settings)
    _fill_scheduler(document, plan, settings)
    fill_zero_sizes(document, model, plan)
    _suit_the_engine(document, plan)
    _leave_the_rest_to_deepspeed(document)
    return replace(plan, document=document, notices=(*plan.notices, *document.notices))


def _fill_batch(document: Document, plan: Plan, settings: Settings, origin: str) -> None:
    batch = plan.batch
    document.pop("dstrain")
    if batch.capacity != batch.global_size:
        document.set(TRUE_BATCH_KEY, batch.global_size, origin)
        origin = (
            f"DeepSpeed needs the product of the next two; a step still has {batch.global_size}"
        )
    document.rewrite("train_batch_size", batch.capacity, origin)
    micro_origin = settings.origins.get("per_device_train_batch_size", "chosen to fit")
    document.fill("train_micro_batch_size_per_gpu", batch.micro_size, micro_origin)
    document.rewrite(
        "gradient_accumulation_steps", batch.accumulation, "enough for the global batch"
    )


def _fill_precision(document: Document, plan: Plan, settings: Settings) -> None:
    origin = settings.origins.get("precision", "what suits this machine")
    autocast = document.literal("torch_autocast.enabled")
    for name in ("bf16", "fp16"):
        document.fill(f"{name}.enabled", plan.precision == name and not autocast, origin)
    if autocast:
        document.fill("torch_autocast.dtype", "bfloat16", origin)
    elif document.get("torch_autocast"):
        document.fill("torch_autocast.enabled", False, "bf16.enabled and fp16.enabled need none")
    if document.get("bf16.enabled") and document.stage:
        document.fill("data_types.grad_accum_dtype", "fp32", "so that the split changes no sum")

    weights = next((name for name in ("bf16", "fp16") if document.get(f"{name}.enabled")), "fp32")
    spellings = {"bf16": "bf16 bfloat16", "fp16": "fp16 float16 half", "fp32": "fp32 float32 float"}
    if (dtype := document.literal("data_types.param_dtype")) not in (
        None,
        *spellings[weights].split(),
    ):
        raise disagreement(
            document, [f"data_types.param_dtype is {dtype}, but weights are {weights}"]
        )


def _fill_optimizer(document: Document, plan: Plan, settings: Settings) -> None:
    options = plan.options
    document.fill("gradient_clipping", options.max_grad_norm, settings.origin("max_grad_norm"))
    if document.get("optimizer") is None:
        return
    document.fill("optimizer.type", OPTIMIZERS[options.optim].title, settings.origin("optim"))
    if options.optim == "adam":
        document.fill("optimizer.params.adam_w_mode", False, settings.origin("optim"))
    if options.adam_beta1 is not None:
        betas = [options.adam_beta1, options.adam_beta2]
        if document.get("optimizer.params.betas") != betas:
            origin = " and ".join(map(settings.origin, ("adam_beta1", "adam_beta2")))
            document.set("optimizer.params.betas", betas, origin)
    linked = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
    for key, option in linked.items():
        if (value := getattr(options, option)) is not None:
            _state(document, f"optimizer.params.{key}", value, settings.origin(option))
    for key, value in options.optim_args.items():
        _state(document, f"optimizer.params.{key}", value, "--optim_args")


def _fill_scheduler(document: Document, plan: Plan, settings: Settings) -> None:
    if document.get("scheduler") is None:
        return
    options = plan.options
    kind = SCHEDULES[options.lr_scheduler_type]
    document.fill("scheduler.type", options.lr_scheduler_type, settings.origin("lr_scheduler_type"))
    # DeepSpeed's schedules refuse a warm-up of 0.
    warmup = max(1, plan.warmup_steps) if kind.from_deepspeed else plan.warmup_steps
    if conflicts := list(_step_conflicts(document, plan, warmup)):
        raise disagreement(document, conflicts)
    warmup_origin = settings.origin("warmup_ratio" if options.warmup_ratio else "warmup_steps")
    values = {
        kind.peak_key: (options.learning_rate, settings.origin("learning_rate")),
        kind.warmup_key: (warmup, warmup_origin),
        kind.total_key: (plan.total_steps, "the length of the run"),
    } | {
        key: (value, "--lr_scheduler_kwargs") for key, value in options.lr_scheduler_kwargs.items()
    }
    if document.get("scheduler.params.warmup_min_lr") == AUTO:
        values.setdefault("warmup_min_lr", (0, "warm-up starts from 0"))
    if options.lr_scheduler_type == "OneCycle":
        values.setdefault("cycle_min_lr", (options.learning_rate / 10, "a tenth of the peak"))
    for key, (value, origin) in values.items():
        if key:
            _state(document, f"scheduler.params.{key}", value, origin)


def _step_conflicts(document: Document, plan: Plan, warmup: int) -> Iterator[str]:
    kind = SCHEDULES[plan.options.lr_scheduler_type]
    expected = {
        kind.total_key: (plan.total_steps, "--num_train_epochs"),
        kind.warmup_key: (warmup, "--warmup_ratio"),
    }
    for key, (steps, flag) in expected.items():
        written = parse_scalar(document.literal(f"scheduler.params.{key}"))
        if key and written not in (None, steps) and (written, steps) not in ((0, 1), (1, 0)):
            yield f"scheduler.params.{key} is {written}, but {flag} comes to {steps} steps"


def _state(document: Document, path: str, value: object, origin: str) -> None:
    """Make a key of an untyped section say what will be used, and in the right type."""
    written = document.literal(path)
    if parse_scalar(written) != value:
        document.rewrite(path, value, origin)
    elif type(written) is not type(value):
        document.set(path, value, document.name)


def _suit_the_engine(document: Document, plan: Plan) -> None:
    """Settings that the way dstrain drives the engine needs. None changes what is learnt."""
    if plan.backend != "deepspeed":
        return

    def turn_off(path: str, reason: str) -> None:
        if document.literal(path):
            document.rewrite(path, False, reason)

    varying = "the number of micro-batches varies from step to step"
    document.rewrite("managed_gradient_accumulation", False, varying)
    document.rewrite("zero_allow_untested_optimizer", True, "dstrain has checked the optimizer")
    document.rewrite("zero_force_ds_cpu_optimizer", False, "dstrain picks the optimizer's kernel")
    turn_off("prescale_gradients", "ZeRO scales gradients as it reduces them")
    for direction in ("read", "write"):
        turn_off(
            f"{ZERO}.offload_optimizer.pipeline_{direction}", "saving swaps in a group at a time"
        )
    if document.stage == 1:
        turn_off(f"{ZERO}.overlap_comm", f"stage 1 cannot overlap when {varying}")
    if plan.batch.world_size % (document.literal(f"{ZERO}.zero_hpz_partition_size") or 1):
        document.rewrite(f"{ZERO}.zero_hpz_partition_size", 1, "it must divide the number of ranks")
    if quantised := quantised_collectives(document):
        document.note(f"{' and '.join(quantised)}: int8 messages make results depend on the layout")


def quantised_collectives(document: Document) -> list[str]:
    kinds = ("weights", "nontrainable_weights", "gradients")
    return [path for kind in kinds if document.literal(path := f"{ZERO}.zero_quantized_{kind}")]


def _leave_the_rest_to_deepspeed(document: Document) -> None:
    for path, value in list(leaves(document.tree)):
        if path in DEEPSPEEDS_OWN_AUTO:
            continue
        if value == AUTO:
            document.pop(path)
            document.origins[path] = 'left out: "auto" here is the default, or does not apply'
        elif isinstance(value, list) and AUTO in value:
            raise UserError(
                f'{document.name}: {path} holds "auto", which has no rule\nWrite it out.'
            )
