"""Which options each way of running reads. One run file can serve every command."""

from dstrain.config.options import RunConfig, options_where
from dstrain.errors import UserError
from dstrain.messages import notice

_BOTH = (
    *("model_name_or_path", "model_revision", "task", "tokenizer_name_or_path"),
    *("trust_remote_code", "dataset_config", "dataset_num_proc", "per_device_eval_batch_size"),
    *("ds_config", "backend", "precision", "deterministic", "ddp_backend", "ddp_init_method"),
    *("ddp_timeout", "tf32"),
    *options_where("group", "Examples"),
)
_DATA = {"eval": "eval_dataset", "predict": "dataset"}
_READ = {
    "eval": (
        *(*_BOTH, "dataset_test_split", "skip_bad_rows", "fused_kernels"),
        *options_where("group", "Preferences"),
    ),
    "predict": (*_BOTH, "dataset_train_split", "max_new_tokens"),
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


def options_for(command: str, options: RunConfig) -> RunConfig:
    data = _DATA[command]
    if options.model_name_or_path is None or getattr(options, data) is None:
        raise UserError(
            f"{command} needs a model and rows\nGive --model_name_or_path and --{data}."
        )
    read = options.model_fields_set & {data, *_READ[command]}
    _tell_of_unread(command, options, options.model_fields_set - read)
    return RunConfig(**{name: getattr(options, name) for name in read})


def options_to_rehearse(command: str, options: RunConfig) -> RunConfig:
    _tell_of_unread(command, options, {*_NOT_REHEARSED, *_ONLY_VALIDATED} - {"output_dir"})
    kept = options.model_fields_set.difference(_NOT_REHEARSED)
    return RunConfig(**{name: getattr(options, name) for name in kept})


def _tell_of_unread(command: str, options: RunConfig, names: set[str]) -> None:
    if unread := sorted(filter(options.is_changed, names)):
        notice(f"{command} has no use for {', '.join(f'--{name}' for name in unread)}")
