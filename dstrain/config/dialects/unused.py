"""Other trainers accept options that the rest leave without effect, where dstrain refuses them."""

from collections.abc import Iterator, Mapping
from typing import Any

from dstrain.config.optimizer_kinds import OPTIMIZERS, squash
from dstrain.config.values import parse_scalar

_OFF = ("none", "false", "no", "off", "0", "0.0", "-1")
_OF_EVALUATION = (
    *("eval_steps", "eval_strategy", "eval_on_start", "per_device_eval_batch_size"),
    *("metric_for_best_model", "greater_is_better", "load_best_model_at_end"),
    *("early_stopping_patience", "dataset_test_split"),
)


def unused_options(options: Mapping[str, Any]) -> Iterator[str]:
    def is_on(name: str) -> bool:
        return str(options.get(name)).lower() not in _OFF

    def starting(*prefixes: str) -> list[str]:
        return [name for name in options if name.startswith(prefixes)]

    yield from (name for name in ("validation_split", "max_steps") if not is_on(name))
    if not (is_on("eval_dataset") or is_on("validation_split")):
        yield from _OF_EVALUATION
    if not is_on("eval_dataset"):
        yield "dataset_test_split"
    if not any(map(is_on, ("metric_for_best_model", "load_best_model_at_end"))):
        yield "greater_is_better"
    if options.get("model_revision") == "main":
        yield "model_revision"
    if not is_on("use_peft"):
        yield from starting("lora_", "use_rslora", "use_dora")
    if not is_on("load_in_4bit"):
        yield from ("bnb_4bit_quant_type", "use_bnb_nested_quant")
    if not is_on("push_to_hub"):
        yield from starting("hub_")
    for tracker in ("wandb", "mlflow", "trackio"):
        if tracker not in options.get("report_to", ()):
            yield from starting(f"{tracker}_")
    if is_on("max_steps"):
        yield "num_train_epochs"
    if options.get("lr_scheduler_type") in ("constant", "reduce_lr_on_plateau"):
        yield from starting("warmup_")
    elif parse_scalar(options.get("warmup_steps")):
        yield "warmup_ratio"
    if (kind := OPTIMIZERS.get(squash(str(options.get("optim"))))) and not kind.betas:
        yield from starting("adam_")
