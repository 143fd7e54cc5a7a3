"""What the tasks that compare the log-probabilities of whole answers have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.core.tensors import to_device
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.encoders.preference import PreferenceEncoder
from dstrain.data.examples import IGNORED, Example, Preference
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.tasks.causal_lm import DecoderSpec, decoder_sample
from dstrain.models.tasks.task_spec import TraceSample

PAIR_METRICS = (
    *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"),
    *("logps/chosen", "logps/rejected"),
)


def by_answer(values: Tensor, batch: TokenBatch) -> Tensor:
    """Sum [targets] into [answers] in fp64, as the loss is a small difference of large sums."""
    running = F.pad(values.double().cumsum(0), (1, 0))
    return running[F.pad(batch.counts.cumsum(0), (1, 0))].diff()


def with_count(values: Tensor) -> Tensor:
    """Return the sum and the count from which a mean is logged."""
    total = values.detach().double().sum()
    return torch.stack([total, torch.full_like(total, len(values))])


def pair_metrics(rewards: Tensor, log_probs: Tensor) -> dict[str, Tensor]:
    """Both arguments are [pairs, 2], with the chosen answer first."""
    chosen, rejected = rewards.T
    columns = (chosen, rejected, chosen - rejected, chosen > rejected, *log_probs.T)
    return dict(zip(PAIR_METRICS, map(with_count, columns), strict=True))


@dataclass(frozen=True)
class AnswerBatch:
    tokens: TokenBatch  # It has each pair's chosen answer, then its rejected one.
    is_answer: Tensor  # [targets], false for those of a prompt
    pairs: int


@dataclass(frozen=True)
class ReferenceFree(CollatingTask):
    """A loss of both answers' mean log-probabilities, plus the chosen one's cross-entropy."""

    path: ForwardPath
    device: torch.device
    options: RunConfig
    router_loss_weight: float
    nll_weight: float

    @abstractmethod
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor: ...

    @staticmethod
    def as_trained(pair: Preference) -> Preference:
        """Return the pair with the targets of the cross-entropy as its chosen answer's."""
        return pair

    def denominators(self, pairs: Sequence[Preference]) -> dict[str, float]:
        targets = sum(self.as_trained(pair).chosen.num_targets for pair in pairs)
        return {"pairs": len(pairs), "chosen": targets}

    def collate(self, pairs: Sequence[Preference]) -> AnswerBatch:
        answers: list[Example] = [one for pair in pairs for one in pair.sequences]
        trained = [one for pair in pairs for one in self.as_trained(pair).sequences]
        both = zip(answers, trained, strict=True)
        labels = [own.labels[1:][full.labels[1:] != IGNORED] for own, full in both]
        is_answer = to_device(np.concatenate([[], *labels]) != IGNORED, self.device)
        return AnswerBatch(self.path.collate(trained, self.device), is_answer, len(pairs))

    def sums(self, model: torch.nn.Module, batch: AnswerBatch) -> Sums:
        tokens, has_aux = batch.tokens, bool(self.router_loss_weight) and model.training
        each, _, aux_losses = self.path.losses(model, tokens, router_loss=has_aux)
        # A dummy batch has one answer and no pair, so the slice keeps only the autograd graph.
        whole, answers, lengths = (
            by_answer(values, tokens)[: 2 * batch.pairs].view(batch.pairs, 2)
            for values in (each, each * batch.is_answer, batch.is_answer)
        )
        log_probs = -answers / lengths  # [pairs, 2]
        total, nll = self.pair_losses(*log_probs.T).sum(), whole[:, 0].sum()
        if aux_losses is not None:
            total = total + self.router_loss_weight / 2 * aux_losses[: 2 * batch.pairs].sum()
        metrics = pair_metrics(self.options.beta * log_probs, log_probs)
        metrics["nll_loss"] = torch.stack([nll.detach(), tokens.counts[::2].sum()])
        return Sums({"pairs": total.float(), "chosen": self.nll_weight * nll.float()}, metrics)


class PreferenceSpec(DecoderSpec):
    encoder: ClassVar[type[Encoder]] = PreferenceEncoder
    options: ClassVar[tuple[str, ...]] = (*DecoderSpec.options, "beta")
    defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6, "disable_dropout": True}

    def check_model(self, spec: ModelSpec, is_trained: bool) -> None:
        if not spec.options.beta:
            raise UserError(f"--beta is 0, so {self.name} would have no rewards\nGive more than 0.")

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return PAIR_METRICS

    def trace_sample(
        self, corpus: Corpus, path: ForwardPath | None, tokens: Callable[[int], Any]
    ) -> TraceSample:
        length = corpus.shape.longest // self.encoder.sequences_per_example
        return decoder_sample(tokens(length), path, summed=False)
