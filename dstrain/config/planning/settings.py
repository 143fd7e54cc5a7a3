"""Settings hold what can be decided before the model and the data are opened."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dstrain.config.consistency import check_consistency
from dstrain.config.ds.adoption import adopt
from dstrain.config.ds.ds_config import ZERO, DSConfig
from dstrain.config.ds.features import screen_features
from dstrain.config.ds.legacy import translate
from dstrain.config.ds.schema import check_keys
from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import Precision, RunConfig
from dstrain.config.planning.facts import Machine
from dstrain.core.errors import UserError

Backend = Literal["deepspeed", "ddp"]
_BY_DEEPSPEED = ("tensor_parallel_size", "expert_parallel_size")


@dataclass(frozen=True)
class Settings:
    options: RunConfig  # with the config's literals adopted and the optimizer's defaults filled in
    backend: Backend
    precision: Precision
    ds: DSConfig | None = None
    origins: dict[str, str] = field(default_factory=dict)  # of the options that were given
    notices: tuple[str, ...] = ()
    evaluates: bool = False

    def origin(self, option: str) -> str:
        return self.origins.get(option, f"the default of --{option}")

    def with_defaults(self, defaults: dict[str, Any], origin: str) -> "Settings":
        """Return a copy with these values for options that neither user nor config gave."""
        unset = {name: value for name, value in defaults.items() if name not in self.origins}
        origins = self.origins | dict.fromkeys(unset, origin)
        return replace(self, options=self.options.with_options(unset), origins=origins)


def settle(
    options: RunConfig, written: DSConfig | None, machine: Machine, has_eval_data: bool = False
) -> Settings:
    """Reconcile the options with a DeepSpeed config, without changing either argument."""
    origins = {name: f"--{name}" for name in options.model_fields_set}
    notices: list[str] = []
    ds = checked(written) if written else None
    if ds:
        options, sources = adopt(ds, options)
        origins |= {option: f"{path} in {ds.name}" for option, path in sources.items()}
        # To DeepSpeed, a micro-batch size with no other batch number means no accumulation.
        is_alone = not (options.global_batch_size or options.gradient_accumulation_steps)
        key = "gradient_accumulation_steps"
        if is_alone and ds.literal("train_micro_batch_size_per_gpu") and not ds.get(key):
            options, origins[key] = options.with_options({key: 1}), "DeepSpeed's default"
        notices += ds.notices
    evaluates = has_eval_data or options.eval_dataset is not None or bool(options.validation_split)
    check_consistency(options, evaluates)
    if options.max_steps and options.is_given("num_train_epochs"):
        notices.append("--max_steps sets the length of the run, in place of --num_train_epochs")

    splitting = {name: None for name in _BY_DEEPSPEED if (getattr(options, name) or 1) > 1}
    if splitting and ds and not (ds.stage or ds.leaves_stage_open):
        ds.rewrite(f"{ZERO}.stage", 1, "dstrain runs AutoTP and AutoEP from stage 1 on")
    backend, reason = _choose_backend(options, ds, machine)
    notices += filter(None, [reason])
    if splitting and backend == "ddp":
        flags = " and ".join(f"--{name}" for name in splitting)
        notices.append(f"without DeepSpeed's engine the run goes on without {flags}")
        options = options.model_copy(update=splitting)
    kind = OPTIMIZERS[options.optim]
    if backend == "deepspeed" and ds and kind.needs_full_tensors:
        raise UserError(
            f"{kind.title} {kind.needs_full_tensors}, so the flat shards of ZeRO stage "
            f"{ds.stage or 1} would change its mathematics\n"
            "Use stage 0 (--ds_config zero0) or --backend ddp, or choose another --optim."
        )
    precision = _choose_precision(options, ds, machine)
    if machine.is_xla and (precision == "fp16" or kind.is_8bit):
        what = "--optim adamw_8bit" if kind.is_8bit else "--precision fp16"
        raise UserError(f"an XLA device cannot run {what}\nUse adamw, in bf16 or fp32.")
    options = _with_optimizer_defaults(options)
    return Settings(options, backend, precision, ds, origins, tuple(notices), evaluates)


def _with_optimizer_defaults(options: RunConfig) -> RunConfig:
    kind = OPTIMIZERS[options.optim]
    beta1, beta2 = kind.betas or (None, None)
    defaults = {"adam_beta1": beta1, "adam_beta2": beta2, "adam_epsilon": kind.eps}
    return options.with_options({k: v for k, v in defaults.items() if not options.is_given(k)})


def _choose_backend(
    options: RunConfig, ds: DSConfig | None, machine: Machine
) -> tuple[Backend, str | None]:
    if options.backend == "deepspeed" and machine.is_xla:
        raise UserError("DeepSpeed does not run on an XLA device\nLeave --backend out.")
    if options.backend == "deepspeed" and not machine.has_deepspeed:
        raise UserError(
            "--backend deepspeed was asked for, but DeepSpeed is not installed\n"
            "Run `pip install deepspeed`, or leave --backend out to train on DDP."
        )
    if ds is None:
        return "ddp", None
    if ds.leaves_stage_open:
        kind = OPTIMIZERS[options.optim]
        if kind.needs_full_tensors and options.backend == "auto":
            return "ddp", f"{kind.title} {kind.needs_full_tensors}, so it runs on DDP, unsharded"
    elif ds.stage == 0:
        return "ddp", f"{ds.name}: stage 0 shards nothing, so it runs on the DDP engine"
    if options.backend != "ddp" and machine.has_deepspeed and not machine.is_xla:
        return "deepspeed", None
    cause = "--backend is ddp" if options.backend == "ddp" else "DeepSpeed is not installed"
    cause = "DeepSpeed does not run on an XLA device" if machine.is_xla else cause
    return "ddp", (
        f"{cause}, so the run goes on DDP, without ZeRO's sharding or offload. The batch, "
        f"optimizer, schedule, clipping and precision of {ds.name} still hold."
    )


def _choose_precision(options: RunConfig, ds: DSConfig | None, machine: Machine) -> Precision:
    if options.precision != "auto":
        return options.precision
    bf16, fp16 = (ds.get(f"{name}.enabled") if ds else None for name in ("bf16", "fp16"))
    if machine.native_bf16 and bf16 is not False:
        return "bf16"
    # A config that turns bf16 off and never mentions fp16 asks for fp32.
    if machine.device == "cuda" and fp16 is not False and (fp16 or bf16 is not False):
        return "fp16"
    return "fp32"


def checked(written: DSConfig) -> DSConfig:
    ds = written.copy()
    problems = translate(ds)
    mistyped = check_keys(ds)
    problems += mistyped or screen_features(ds)  # Screening relies on valid types.
    if problems:
        raise UserError.listing(f"{ds.name} cannot be run as it is", problems)
    return ds
