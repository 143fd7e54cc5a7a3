"""What fine-tuning cannot do on an XLA device, where every new shape would be compiled."""

from collections.abc import Iterator

from dstrain.core.errors import UserError
from dstrain.models.model_spec import ModelSpec

_TASKS = ("causal_lm", "classification", "seq2seq")
_OPTIONS = ("eval_samples", "eval_metrics", "neftune_noise_alpha", "torch_compile")


def check_runs_on_xla(spec: ModelSpec) -> None:
    if problems := list(_problems(spec)):
        raise refusal(", ".join(problems))


def refusal(what: str) -> UserError:
    return UserError(
        f"an XLA device cannot run {what}\nSet USE_TORCH_XLA=0 to run that on the CPU."
    )


def _problems(spec: ModelSpec) -> Iterator[str]:
    if spec.task.name not in _TASKS:
        yield f"--task {spec.task.name}"
    yield from (f"--{name}" for name in _OPTIONS if getattr(spec.options, name))
    if spec.source.quantisation:
        yield "a quantised model"
    if spec.reads_images:
        yield "images"
    if any("expert" in name for name, _ in spec.meta_model().named_parameters()):
        yield "a mixture of experts"
