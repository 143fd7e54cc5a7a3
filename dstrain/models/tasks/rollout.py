"""A rollout turns a step's prompts into completions with advantages, the same on every layout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from dstrain.config.options import RunConfig
from dstrain.data.examples import Example
from dstrain.data.prompts import Prompt
from dstrain.models.decoding import Decoded

_LEAST_SPREAD = 1e-4  # TRL adds this to a standard deviation.


class Environment(Protocol):
    """Samples and scores on all ranks, each of which gets every result."""

    @property
    def reward_names(self) -> Sequence[str]: ...

    def sample(self, prompts: Sequence[Prompt], keys: Sequence[int] | None) -> list[Decoded]:
        """Complete each prompt with the noise of its key, or without keys greedily."""

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Decoded], group: int) -> Any:
        """Return [replies, rewards], with NaN where a reward does not apply."""


@dataclass(frozen=True)
class Completion(Example):
    advantage: float
    denominator: float  # of its whole step's loss
    old_log_probs: Any = None  # [targets], under the policy that sampled it, if that has changed
    summary: Mapping[str, Any] = field(default_factory=dict)  # A step's first one has its metrics.


def roll_out(
    prompts: Sequence[Prompt], environment: Environment, options: RunConfig
) -> list[Completion]:
    """Return the completions that have a gradient, after one that only carries the metrics."""
    size, is_training = options.num_generations, bool(prompts[0].rollout)
    asked = [prompt for prompt in prompts for _ in range(size if is_training else 1)]
    replies = environment.sample(asked, _keys(asked) if is_training else None)
    scores = environment.score(asked, replies, len(asked) // len(prompts))
    weights = options.reward_weights or [1.0] * scores.shape[1]
    is_scored = ~np.isnan(scores).all(1)
    rewards = np.where(is_scored, np.nansum(scores * weights, axis=1), np.nan)
    lengths = np.array([len(reply.tokens) for reply in replies])
    is_cut = np.array([not reply.has_stopped for reply in replies])
    by_name = zip(environment.reward_names, scores.T, strict=True)
    means = {"reward": rewards} | {f"rewards/{name}/mean": values for name, values in by_name}
    means |= {"completions/mean_length": lengths, "completions/clipped_ratio": is_cut}
    summary = {name: _sum_and_count(values) for name, values in means.items()}
    start = Example.of(prompts[0].input_ids[:2].clip(min=0), untrained=2).to_arrays()
    if not is_training:
        return [Completion(start[0], start[1], 0.0, 1.0, summary=summary)]

    advantages, spreads = _advantages(rewards.reshape(-1, size), options.scale_rewards)
    summary["reward_std"] = _sum_and_count(spreads)
    summary["frac_reward_zero_std"] = _sum_and_count(spreads == 0)
    summary["entropy"] = [sum(reply.entropy for reply in replies), int(lengths.sum())]
    is_trained = ~(is_cut & options.mask_truncated_completions)
    denominator = {
        "grpo": len(asked),
        "dapo": max(1, int(lengths[is_trained].sum())),
        "dr_grpo": len(asked) * options.max_completion_length,
    }[options.loss_type[0]]
    completions = [Completion(start[0], start[1], 0.0, denominator, summary=summary)]
    for index in np.flatnonzero(is_trained & ((advantages != 0) | (options.beta > 0))):
        prompt = asked[index].input_ids
        whole = Example.of([*prompt, *replies[index].tokens], untrained=len(prompt))
        one = Completion(whole.input_ids, whole.labels, float(advantages[index]), denominator)
        completions.append(one.with_images(asked[index].images))
    return completions


def _keys(prompts: Sequence[Prompt]) -> list[int]:
    """Key the noise to the rollout, the prompt, and which of its completions this is."""
    seen, keys = Counter[bytes](), []
    for prompt in prompts:
        seen[tokens := prompt.input_ids.tobytes()] += 1
        keys.append(xxhash.xxh32_intdigest(f"{prompt.rollout},{seen[tokens]},".encode() + tokens))
    return keys


def _advantages(rewards: NDArray[Any], scaling: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the flat advantages of [groups, size] rewards, and each group's standard deviation."""
    known = np.ma.masked_invalid(rewards)
    is_flat = (known.max(1) == known.min(1)).filled(True)  # Its mean may be off by a rounding.
    spreads = np.where(is_flat, 0.0, known.std(1, ddof=1).filled(0))
    centred = (known - known.mean(1, keepdims=True)).filled(0) * ~is_flat[:, None]
    whole = float(known.std(ddof=1)) if known.count() > 1 else 0.0
    scales = {"group": spreads[:, None] + _LEAST_SPREAD, "batch": whole + _LEAST_SPREAD, "none": 1}
    return (centred / scales[scaling]).ravel(), spreads


def _sum_and_count(values: NDArray[Any]) -> list[float]:
    return [float(np.nansum(values)), int((~np.isnan(values)).sum())]
