"""The optimizers that --optim can name, and the arguments that each one takes."""

import re
from dataclasses import dataclass

from dstrain.core.errors import suggest

_ADAM_BETAS = (0.9, 0.999)


@dataclass(frozen=True)
class OptimizerKind:
    title: str  # as torch and DeepSpeed spell it
    betas: tuple[float, float] | None = None  # defaults; None if it takes none
    eps: float | None = None
    arguments: tuple[str, ...] = ()  # what optim_args may hold
    decays: bool = True
    # Why it cannot run on ZeRO's flat shards, which only suit an elementwise update rule.
    needs_full_tensors: str | None = None
    is_8bit: bool = False  # Its moments take a byte each.


OPTIMIZERS = {
    kind.title.lower(): kind
    for kind in (
        OptimizerKind("AdamW", _ADAM_BETAS, 1e-8, ("amsgrad",)),
        OptimizerKind("AdamW_8bit", _ADAM_BETAS, 1e-8, is_8bit=True),
        OptimizerKind("Adam", _ADAM_BETAS, 1e-8, ("amsgrad",)),
        OptimizerKind("Adamax", _ADAM_BETAS, 1e-8),
        OptimizerKind("NAdam", _ADAM_BETAS, 1e-8, ("momentum_decay", "decoupled_weight_decay")),
        OptimizerKind("RAdam", _ADAM_BETAS, 1e-8, ("decoupled_weight_decay",)),
        OptimizerKind("Lion", (0.9, 0.99)),
        OptimizerKind("SGD", arguments=("momentum", "dampening", "nesterov")),
        OptimizerKind("ASGD", arguments=("lambd", "alpha", "t0")),
        OptimizerKind("Adadelta", eps=1e-6, arguments=("rho",)),
        OptimizerKind("Adagrad", eps=1e-10, arguments=("lr_decay", "initial_accumulator_value")),
        OptimizerKind("RMSprop", eps=1e-8, arguments=("alpha", "momentum", "centered")),
        OptimizerKind("Rprop", arguments=("etas", "step_sizes"), decays=False),
        OptimizerKind(
            "Adafactor",
            arguments=("beta2_decay", "d"),
            needs_full_tensors="factors each matrix by rows and columns",
        ),
        OptimizerKind(
            "Lamb",
            _ADAM_BETAS,
            1e-8,
            ("min_coeff", "max_coeff"),
            needs_full_tensors="scales each update by its tensor's norm",
        ),
        OptimizerKind(
            "Muon",
            _ADAM_BETAS,
            1e-8,
            ("momentum", "nesterov", "ns_steps", "adjust_lr_fn"),
            needs_full_tensors="orthogonalises each matrix",
        ),
        OptimizerKind(
            "LBFGS",
            arguments=(
                *("max_iter", "max_eval", "history_size", "line_search_fn"),
                *("tolerance_grad", "tolerance_change"),
            ),
            decays=False,
            needs_full_tensors="searches along the full gradient",
        ),
    )
}

_OTHER_SPELLINGS = {
    **dict.fromkeys(("adamwtorch", "adamwtorchfused", "adamwhf", "adamwapexfused"), "adamw"),
    **dict.fromkeys(("fusedadam", "cpuadam", "deepspeedcpuadam"), "adamw"),
    **dict.fromkeys(("lion32bit", "fusedlion", "cpulion", "deepspeedcpulion"), "lion"),
    **dict.fromkeys(("pagedadamw", "pagedadamw32bit", "adamw32bit"), "adamw"),
    **dict.fromkeys(
        ("adamw8bit", "adamwbnb8bit", "pagedadamw8bit", "adamwtorch8bit"), "adamw_8bit"
    ),
    "fusedlamb": "lamb",
}


def squash(name: str) -> str:
    """Return the name in lower case, without separators."""
    return re.sub(r"[\s_-]", "", name.lower())


def optimizer_named(spelling: str) -> str:
    name = _OTHER_SPELLINGS.get(squash(spelling), squash(spelling))
    if name not in OPTIMIZERS:
        raise ValueError(f"is not an optimizer that dstrain has; {suggest(spelling, OPTIMIZERS)}")
    return name
