"""Checks that refuse options which the other options or the command would leave unused."""

from collections.abc import Iterator

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig, given_options, options_in, options_with
from dstrain.config.schedule_kinds import PLATEAU, SCHEDULES
from dstrain.config.traits import Trait
from dstrain.core.errors import UserError, suggest
from dstrain.core.logs.messages import notice

_BEST_MODEL_OPTIONS = ("metric_for_best_model", "load_best_model_at_end", "early_stopping_patience")
_EVAL_OPTIONS = (
    *("eval_steps", "eval_strategy", "eval_on_start", "eval_samples", "eval_metrics"),
    *("per_device_eval_batch_size", "max_eval_batches"),
)
FILTERS = ("temperature", "top_p", "top_k")
SAMPLING = ("do_sample", *FILTERS)


def check_consistency(options: RunConfig, evaluates: bool) -> None:
    problems = [*_optimizer_problems(options), *_schedule_problems(options)]
    problems += [*_model_problems(options), *_task_problems(options)]
    problems += [*_data_problems(options), *_layout_problems(options)]
    problems += _batch_problems(options)
    problems += _output_problems(options, evaluates)
    if problems:
        raise UserError.listing("some options do not fit together", problems)


def tracks_best(options: RunConfig) -> bool:
    return any(getattr(options, name) for name in _BEST_MODEL_OPTIONS)


def _model_problems(options: RunConfig) -> Iterator[str]:
    if options.from_scratch and options.use_peft:
        yield "--use_peft would leave the random weights of --from_scratch untrained; keep one"
    if options.from_scratch and options.load_weights_from:
        yield "--from_scratch and --load_weights_from both give the starting weights; keep one"


def _layout_problems(options: RunConfig) -> Iterator[str]:
    if options.torch_compile and not options.fused_kernels:
        yield "--torch_compile compiles the kernels that --fused_kernels false turns off; keep one"
    asked = options.gradient_checkpointing
    if options.activation_offloading and options.is_given("gradient_checkpointing") and not asked:
        yield "--activation_offloading offloads what --gradient_checkpointing keeps; turn that on"
    is_stated = options.is_given("gradient_checkpointing") and asked is not True
    if options.gradient_checkpointing_layers and is_stated:
        yield (
            f"--gradient_checkpointing {str(asked).lower()} and --gradient_checkpointing_layers "
            "both say how many layers to checkpoint; keep one"
        )


def _batch_problems(options: RunConfig) -> Iterator[str]:
    if options.tokens_per_rank and not options.tokens_per_step:
        yield "--tokens_per_rank needs --tokens_per_step"
    implies = options.per_device_train_batch_size and options.gradient_accumulation_steps
    if options.tokens_per_step and (options.global_batch_size or implies):
        other = "global_batch_size" if options.global_batch_size else "gradient_accumulation_steps"
        yield f"--tokens_per_step and --{other} both set the global batch; keep one"
    if options.tokens_per_step and options.reward_funcs:
        yield "a completion's length is not known beforehand; give --global_batch_size for GRPO"


def _task_problems(options: RunConfig) -> Iterator[str]:
    losses, weights = options.loss_type, options.loss_weights
    if weights and len(weights) != len(losses):
        yield f"--loss_weights has {len(weights)} for {len(losses)} loss(es); give one each"
    if len(set(losses)) < len(losses):
        yield "--loss_type names a loss twice; keep one"
    if options.label_smoothing and "sigmoid" not in losses:
        yield "--label_smoothing is for --loss_type sigmoid; leave it out"
    if options.class_names and options.problem_type == "regression":
        yield "regression has no classes; leave --class_names out"
    names = options.class_names
    if names and (len(names) < 2 or len(set(names)) < len(names)):
        yield "--class_names needs two classes or more, each named once"
    rewards, weights = options.reward_funcs, options.reward_weights
    if weights and len(weights) != len(rewards):
        yield f"--reward_weights has {len(weights)} for {len(rewards)} reward(s); give one each"
    if rewards and (options.do_sample is False or options.temperature == 0):
        yield "greedy completions of a prompt would all be the same; give a --temperature above 0"
    if not (options.eval_samples or options.eval_metrics):
        unused = ("max_new_tokens",) if rewards else ("max_new_tokens", *SAMPLING)
        for name in filter(options.is_changed, unused):
            yield f"--{name} is for --eval_samples and `dstrain predict`; leave it out"
    yield from sampling_problems(options)


def _optimizer_problems(options: RunConfig) -> Iterator[str]:
    kind = OPTIMIZERS[options.optim]
    taken = {"adam_beta1": kind.betas, "adam_beta2": kind.betas, "adam_epsilon": kind.eps}
    for name, default in taken.items():
        if default is None and getattr(options, name) is not None:
            yield f"{kind.title} has no use for --{name}; leave it out"
    if options.weight_decay and not kind.decays:
        yield f"{kind.title} has no weight decay; leave --weight_decay out"
    for name in options.optim_args.keys() - kind.arguments:
        yield f"--optim_args: {kind.title} takes no {name}; {suggest(name, kind.arguments)}"


def _schedule_problems(options: RunConfig) -> Iterator[str]:
    schedule = options.lr_scheduler_type
    kind = SCHEDULES[schedule]
    if options.warmup_steps and options.warmup_ratio:
        yield "--warmup_steps and --warmup_ratio are both given; keep one"
    if (options.warmup_steps or options.warmup_ratio) and kind.warmup_key is None:
        yield f"the {schedule} schedule has no warm-up; drop it, or use constant_with_warmup"
    for name in options.lr_scheduler_kwargs.keys() - kind.arguments:
        yield f"--lr_scheduler_kwargs: {schedule} takes no {name}; {suggest(name, kind.arguments)}"
    if options.is_changed("lr_scaling") and not options.lr_reference_batch_size:
        yield "--lr_scaling needs --lr_reference_batch_size"
    if options.random_seed and options.is_given("seed"):
        yield "--seed and --random_seed are both given; keep one"
    if schedule == PLATEAU and not (options.eval_steps or options.eval_strategy):
        yield f"{PLATEAU} follows evaluations; give --eval_dataset and --eval_steps"


def _data_problems(options: RunConfig) -> Iterator[str]:
    sources = len(options.dataset) if type(options.dataset) in (list, dict) else 1
    if options.dataset_weights and (weights := len(options.dataset_weights)) != sources:
        yield f"--dataset_weights has {weights} weight(s) for {sources} source(s); give one each"
    pair = options.prompt_column or options.completion_column
    if sum(map(bool, (options.text_column, options.messages_column, pair))) > 1 and sources == 1:
        yield "the column options name more than one shape of row; keep those of one"
    if options.train_after_eos and options.train_on == "each_turn":
        yield "--train_on each_turn ends each turn at its stop token; leave --train_after_eos out"
    if options.streaming and not options.max_steps:
        yield "the length of a stream is not known beforehand; give --max_steps"
    if options.streaming and options.validation_split:
        yield "--validation_split cannot be drawn from a stream; give --eval_dataset"
    if options.is_given("shuffle_window") and not (options.streaming and options.shuffle):
        yield "--shuffle_window is for a shuffled stream; add --streaming, or leave it out"
    if options.streaming and len(options.dataset_weights) > 1:
        for action in ("eval", "save"):
            if getattr(options, f"{action}_strategy") == "epoch":
                yield f"a weighted mix of streams has no epochs; use --{action}_steps"


def _output_problems(options: RunConfig, evaluates: bool) -> Iterator[str]:
    if not evaluates:
        for name in (*_EVAL_OPTIONS, *_BEST_MODEL_OPTIONS):
            if getattr(options, name):
                yield f"--{name} needs --eval_dataset or --validation_split (a Trainer: eval_data)"
    for action in ("eval", "save"):
        strategy, steps = (getattr(options, f"{action}_{word}") for word in ("strategy", "steps"))
        if strategy == "steps" and not steps:
            yield f"--{action}_strategy steps needs --{action}_steps"
        if strategy not in (None, "steps") and steps:
            yield f"--{action}_steps has no effect with --{action}_strategy {strategy}; keep one"
    if options.save_strategy == "no" and options.save_interval:
        yield "--save_interval has no effect with --save_strategy no; keep one"
    if options.greater_is_better is not None and not tracks_best(options):
        yield "--greater_is_better needs --metric_for_best_model"
    if options.early_stopping_patience and not (options.eval_steps or options.eval_strategy):
        yield "--early_stopping_patience counts evaluations; give --eval_steps"
    for name in ("hub_model_id", "hub_private_repo"):
        if getattr(options, name) and not options.push_to_hub:
            yield f"--{name} needs --push_to_hub"
    for name in options_in("Tracking")[1:]:  # The first is report_to.
        tracker = name.partition("_")[0]
        if getattr(options, name) and not {tracker, "none"} & set(options.report_to):
            yield f"--{name} needs --report_to {tracker}"
    if options.load_weights_from and options.resume_from_checkpoint:
        yield "--load_weights_from starts at step 0 and --resume_from_checkpoint goes on; keep one"


def asks_to_sample(options: RunConfig) -> bool | None:
    """Return whether the options ask for sampling, or None if they do not say."""
    if options.do_sample is not None:
        return options.do_sample
    if options.temperature == 0:
        return False
    return True if any(map(options.is_changed, FILTERS)) else None


def check_sampling(options: RunConfig) -> None:
    if problems := list(sampling_problems(options)):
        raise UserError.listing("some options do not fit together", problems)


def sampling_problems(options: RunConfig) -> Iterator[str]:
    if options.do_sample and options.temperature == 0:
        yield "--temperature 0 takes the likeliest token, and --do_sample samples; keep one"
    elif asks_to_sample(options) is False:
        greedy = "--do_sample false" if options.do_sample is False else "--temperature 0"
        for name in filter(options.is_changed, FILTERS):
            if not (name == "temperature" and options.temperature == 0):
                yield f"--{name} is for sampling, which {greedy} turns off; keep one"


def check_fit_trainer(options: RunConfig) -> None:
    names = {*options_with(Trait.FINETUNE)} - {*options_with(Trait.TRAINER)}
    if given := sorted(filter(options.is_changed, names)):
        raise UserError(
            f"a Trainer has no use for {', '.join(given)}: it is given its model and data\n"
            "Leave that out, or call dstrain.train() for a Hugging Face model."
        )


def check_fit_train(options: RunConfig) -> None:
    if given := list(filter(options.is_changed, options_in("Python API"))):
        raise UserError(
            f"--{given[0]} is for dstrain.Trainer, which trains your own module\nLeave it out."
        )


def options_for_dry_run(command: str, options: RunConfig) -> RunConfig:
    dropped = set(options_with(Trait.NO_DRY_RUN))
    # These stay, so that they are refused wherever `train` would refuse them.
    unused = {*options_in("Output", "Checkpoints"), "per_device_eval_batch_size"} - {"output_dir"}
    warn_of_unread(command, options, dropped | unused)
    return RunConfig(**given_options(options, options.model_fields_set - dropped))


def warn_of_unread(command: str, options: RunConfig, names: set[str]) -> None:
    if unread := sorted(filter(options.is_changed, names)):
        notice(f"{command} has no use for {', '.join(f'--{name}' for name in unread)}")
