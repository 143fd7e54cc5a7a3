"""Which options `eval` and `predict` read, so that one run file can serve every command."""

from dstrain.config.options import RunConfig, options_where
from dstrain.errors import UserError
from dstrain.messages import notice

_BOTH = (
    *("model_name_or_path", "model_revision", "task", "tokenizer_name_or_path"),
    *("trust_remote_code", "dataset_config", "dataset_num_proc", "per_device_eval_batch_size"),
    *("ds_config", "backend", "precision", "deterministic"),
    *options_where("group", "Examples"),
)
_DATA = {"eval": "eval_dataset", "predict": "dataset"}
_READ = {
    "eval": (*_BOTH, "dataset_test_split", "skip_bad_rows", *options_where("group", "Preferences")),
    "predict": (*_BOTH, "dataset_train_split", "max_new_tokens"),
}


def options_for(command: str, options: RunConfig) -> RunConfig:
    data = _DATA[command]
    if options.model_name_or_path is None or getattr(options, data) is None:
        raise UserError(
            f"{command} needs a model and rows\nGive --model_name_or_path and --{data}."
        )
    read = options.model_fields_set & {data, *_READ[command]}
    if unread := sorted(filter(options.is_changed, options.model_fields_set - read)):
        notice(f"{command} has no use for {', '.join(f'--{name}' for name in unread)}")
    return RunConfig(**{name: getattr(options, name) for name in read})
