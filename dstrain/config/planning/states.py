"""This counts the bytes of weights, gradients and optimizer state that each rank holds."""

from dataclasses import dataclass, replace

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig
from dstrain.config.planning.footprint import Weights
from dstrain.config.planning.run_plan import Plan

# Tensors of a weight's size in an optimizer's state, where that is not two.
_MOMENTS = {"sgd": 0, "adafactor": 0, "lion": 1, "asgd": 1, "adagrad": 1, "rmsprop": 1, "muon": 1}
_ONE_MORE_MOMENT = {
    "amsgrad": ("adam", "adamw"),
    "momentum": ("sgd", "rmsprop"),
    "centered": ("rmsprop",),
}
_LARGE_MATRIX_SHARE = 1 / 100  # as a share of the model, a threshold that few matrices exceed
_NVME_BUFFERS = 4  # DeepSpeed's default; each holds a sub-group of one kind of state


@dataclass(frozen=True)
class States:
    weights: float = 0
    optimizer: float = 0  # with the fp32 master weights, and any moving average
    gradients: float = 0  # filled by the backward pass and freed by the update
    gradient_store: float = 0  # gradient buffers that are never freed
    buckets: float = 0  # communication buckets, which are never freed either
    kept: float = 0  # weights that ZeRO-3 leaves gathered
    gathered: float = 0  # weights that are gathered or dequantised, and released, during a pass
    passing: float = 0  # gradients waiting to be reduced as a backward pass ends
    update: float = 0  # the optimizer's temporary copies

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.gradients + self.gradient_store


def states_of(plan: Plan, weights: Weights, sharded: Weights, device: str) -> tuple[States, States]:
    """Return the model states on the device, and those offloaded to the host.

    `weights` are those in a rank's model, and `sharded` those of all the ranks that ZeRO spans.
    """
    if not plan.sharding.stage:
        on_device, on_host = _replicated(plan, weights, device), States()
    elif plan.sharding.stage == 3:
        on_device, on_host = _stage_3(plan, weights, sharded)
    else:
        on_device, on_host = _stages_1_and_2(plan, weights, sharded, device)
    dequantised = (2 if plan.casts_frozen else 4) * weights.quantised.largest
    return replace(on_device, gathered=on_device.gathered + dequantised), on_host


def moments(options: RunConfig) -> int:
    name, arguments = options.optim, options.optim_args
    if name == "lbfgs":
        return 2 + 2 * int(arguments.get("history_size", 100))
    further = [key for key, names in _ONE_MORE_MOMENT.items() if name in names]
    return _MOMENTS.get(name, 2) + sum(bool(arguments.get(key)) for key in further)


def moment_bytes(options: RunConfig) -> float:
    """Return the bytes of a weight's moments. In 8 bits, 256 of them share an fp32 scale."""
    return moments(options) * (1 + 4 / 256 if OPTIMIZERS[options.optim].is_8bit else 4)


def _replicated(plan: Plan, weights: Weights, device: str) -> States:
    options, trained, largest = plan.options, 4 * weights.trained, 4 * weights.largest_trained
    has_buckets = plan.mesh.sharding.size > 1
    if device == "cpu":
        update = 2 * largest  # the norm is summed in fp64
    else:  # torch's other optimizers work on all tensors at once
        update = 0 if options.optim in ("adam", "adamw", "adamw_8bit") else trained
    frozen_width = 2 if plan.casts_frozen else 4
    return States(
        weights=weights.bytes_at(frozen_width) + (4 - frozen_width) * weights.trained,
        optimizer=weights.trained * moment_bytes(options) + trained * bool(options.ema_decay),
        gradients=0 if has_buckets else trained,
        gradient_store=trained if has_buckets else 0,
        passing=largest,
        update=update,
    )


def _stages_1_and_2(
    plan: Plan, weights: Weights, sharded: Weights, device: str
) -> tuple[States, States]:
    width, summed = _element_bytes(plan)
    trained, share = weights.trained, sharded.trained / plan.mesh.sharding.size
    bucket = plan.sharding.reduce_bucket
    if device == "cpu":  # where pages that are never written take no memory
        bucket = min(bucket, trained)
    is_offloaded = plan.sharding.optimizer_offload
    on_device = States(
        weights=weights.bytes_at(width),
        optimizer=_optimizer_bytes_per_weight(plan) * share,
        gradients=summed * (trained if plan.sharding.stage == 1 else share),
        buckets=summed * bucket * (2 if plan.sharding.overlaps_communication else 1),
        passing=(width + summed) * weights.largest_trained,
        update=max(4 * share, 8 * min(share, weights.largest_trained)),  # a norm is taken in fp64
    )
    # In this case DeepSpeed uses its BF16_Optimizer.
    if plan.sharding.stage == 1 and summed > width and not is_offloaded:
        # For the all-reduce, it casts all of the fp32 gradient to bf16 at once.
        full = width * trained
        on_device = replace(on_device, gradients=full, gradient_store=summed * trained, update=full)
    if not is_offloaded:
        return on_device, States()
    staging = width * weights.largest_trained  # a transfer buffer on the device and the host
    on_host = States(
        optimizer=on_device.optimizer, gradient_store=4 * share, buckets=2 * width * share + staging
    )
    on_device = replace(
        on_device,
        buckets=on_device.buckets + staging,
        passing=on_device.passing + 8 * min(share, weights.largest_trained),  # its norm, in fp64
    )
    # Stage 2 sends each gradient on at once, unless it is summed in a wider type.
    held = on_device.gradients if plan.sharding.stage == 1 or summed > width else 0
    return replace(on_device, optimizer=0, gradients=held, update=0), on_host


def _stage_3(plan: Plan, weights: Weights, sharded: Weights) -> tuple[States, States]:
    width, summed = _element_bytes(plan)
    ranks = plan.mesh.sharding.size
    share = sharded.trained / ranks
    sub_group = min(share, plan.sharding.sub_group + weights.largest_trained / ranks)
    kept, gathered = _gathered_bytes(plan, weights, width)
    on_device = States(
        weights=sharded.bytes_at(width) / ranks,
        optimizer=_optimizer_bytes_per_weight(plan) * share,
        gradient_store=summed * share,
        buckets=summed * min(plan.sharding.reduce_bucket, weights.trained),
        kept=kept,
        gathered=gathered,
        passing=(width + summed) * weights.largest_trained,
        # The largest of the flat gradient, an fp64 norm, and the all-gather of the kept weights.
        update=max(4 * sub_group, 8 * weights.largest_trained / ranks, kept),
    )
    on_host = States()
    if place := plan.sharding.optimizer_offload:
        on_host = States(
            optimizer=on_device.optimizer if place == "cpu" else 4 * _NVME_BUFFERS * sub_group,
            gradient_store=on_device.gradient_store,
            buckets=4 * share if place == "cpu" else 0,
        )
        on_device = replace(on_device, optimizer=0, gradient_store=0, update=kept)
    if place := plan.sharding.param_offload:
        held = min(on_device.weights, width * 1e9) if place == "nvme" else on_device.weights
        on_device, on_host = replace(on_device, weights=0), replace(on_host, weights=held)
    return on_device, on_host


def _gathered_bytes(plan: Plan, weights: Weights, width: int) -> tuple[float, float]:
    """Return the bytes that ZeRO-3 leaves gathered, and the most that it gathers besides."""
    sharding, packed, everything = plan.sharding, weights.quantised, weights.bytes_at(width)
    # DeepSpeed's sizes count elements, and those of a quantised weight are bytes.
    element = 1 if packed.total else width
    kept = 0.0
    if sharding.largest_persistent >= _LARGE_MATRIX_SHARE * everything / element:
        kept = min(element * sharding.all_persistent, everything)
    elif packed.total and plan.tradeoffs.kept_parameters:
        kept = width * weights.trained
    # A weight stays gathered if the backward pass needs it within the reuse distance, and
    # prefetching runs ahead of the pass as far as it is allowed to.
    prefetched = sharding.most_live if sharding.prefetch_bucket else 0
    waiting = element * max(sharding.reuse_distance / 2, prefetched)
    largest = max(width * weights.largest, packed.most_bytes_in_a_module)
    return kept, min(waiting + largest, everything - kept)


def _optimizer_bytes_per_weight(plan: Plan) -> float:
    return 4 * (1 + bool(plan.options.ema_decay)) + moment_bytes(plan.options)


def _element_bytes(plan: Plan) -> tuple[int, int]:
    """Return the bytes of one weight, and of one gradient as it is accumulated."""
    width = 2 if plan.casts_weights else 4
    return width, 4 if plan.sharding.accumulates_in_fp32 else width
