"""Which options each way of running reads. One run file can serve every command."""

from dstrain.config.options import RunConfig, options_where
from dstrain.config.sampling_options import SAMPLING
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice

_MODEL = (
    *("model_name_or_path", "model_revision", "tokenizer_name_or_path", "chat_template_path"),
    *("trust_remote_code", "precision"),
)
_SCORING = (
    *(*_MODEL, "task", "per_device_eval_batch_size", "ds_config", "backend", "deterministic"),
    *("ddp_backend", "ddp_init_method", "ddp_timeout", "tf32", "dataset_num_proc"),
    *("dataset_config", "dataset_test_split", "max_samples", "ignore_columns"),
    *options_where("group", "Examples"),
)
_GENERATING = ("max_new_tokens", *SAMPLING, "seed")
# Besides the options that name the rows.
READ = {
    "eval": (*_SCORING, "skip_bad_rows", "fused_kernels", *options_where("group", "Preferences")),
    "predict": (*_SCORING, *_GENERATING, "dataset_train_split"),
    "chat": (*_MODEL, *_GENERATING),
}

# `check` and `profile` keep nothing and tell nobody, so they leave these out.
_NOT_REHEARSED = (
    *(name for group in ("Tracking", "Hub") for name in options_where("group", group)),
    *("fast_dev_run", "histogram_steps", "max_time", "resume_from_checkpoint", "allow_changed"),
    *options_where("group", "Generation"),
)
# These they refuse wherever `train` would, and then do not act on.
_ONLY_VALIDATED = (
    *(name for group in ("Output", "Checkpoints") for name in options_where("group", group)),
    "per_device_eval_batch_size",
)

_NOT_FOR_A_TRAINER = (
    "Model",
    "LoRA",
    "Preferences",
    "Classification",
    "Generation",
    "Data",
    "Examples",
)


def check_fit_trainer(options: RunConfig) -> None:
    names = {name for group in _NOT_FOR_A_TRAINER for name in options_where("group", group)}
    names -= {"freeze", "load_weights_from", "shuffle"}
    names |= {"fused_kernels", "torch_compile"}
    if given := sorted(filter(options.is_changed, names)):
        raise UserError(
            f"a Trainer has no use for {', '.join(given)}: it is handed its model and data\n"
            "Leave that out, or call dstrain.train() for a Hugging Face model."
        )


def check_fit_train(options: RunConfig) -> None:
    if given := list(filter(options.is_changed, options_where("group", "Python API"))):
        raise UserError(
            f"--{given[0]} is for dstrain.Trainer, which trains your own module\nLeave it out."
        )


def options_for_dry_run(command: str, options: RunConfig) -> RunConfig:
    tell_of_unread(command, options, {*_NOT_REHEARSED, *_ONLY_VALIDATED} - {"output_dir"})
    kept = options.model_fields_set.difference(_NOT_REHEARSED)
    return RunConfig(**{name: getattr(options, name) for name in kept})


def tell_of_unread(command: str, options: RunConfig, names: set[str]) -> None:
    if unread := sorted(filter(options.is_changed, names)):
        notice(f"{command} has no use for {', '.join(f'--{name}' for name in unread)}")
