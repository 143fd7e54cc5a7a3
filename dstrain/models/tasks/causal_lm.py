"""Next-token prediction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dstrain.config.options import RunConfig, options_in
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.examples import Example
from dstrain.data.shapes import Recogniser
from dstrain.models.flops import DecoderFlops
from dstrain.models.model_spec import ModelSpec
from dstrain.models.neftune import WithNoise
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.plain import PlainModel
from dstrain.models.rewards import TextScorer
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.smoothing import SmoothedTargets
from dstrain.models.source import ModelSource
from dstrain.models.tasks.bucketed_lm import BucketedLM
from dstrain.models.tasks.padding import Padding
from dstrain.models.tasks.task_spec import (
    GENERATION_OPTIONS,
    TOKEN_ACCURACY,
    TaskContext,
    TaskSpec,
    TraceSample,
    register_task,
)
from dstrain.models.vision.tower import TowerCost

_TARGETS_TRACED = 23  # The chunked head takes the same memory for any number.


@dataclass(frozen=True)
class CausalLM(CollatingTask):
    path: ForwardPath
    device: torch.device
    router_loss_weight: float = 0.0  # Only a mixture of experts has a router auxiliary loss.
    label_smoothing: float = 0.0

    def denominators(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Example]) -> TokenBatch:
        return self.path.collate(examples, self.device)

    def sums(self, model: torch.nn.Module, batch: TokenBatch) -> Sums:
        if self.label_smoothing and model.training:
            batch = replace(
                batch, soft_targets=SmoothedTargets(batch.targets, self.label_smoothing)
            )
        has_aux = bool(self.router_loss_weight) and model.training
        total, hits, aux_losses = self.path.losses(model, batch, summed=True, router_loss=has_aux)
        metrics = {}
        if model.training:
            metrics[TOKEN_ACCURACY] = torch.stack([hits, batch.counts.sum()])
        if aux_losses is not None:
            aux_loss = (aux_losses * batch.counts).sum()
            total = total + self.router_loss_weight * aux_loss
            metrics["aux_loss"] = torch.stack([aux_loss, batch.counts.sum()])
        return Sums({"tokens": total}, metrics)


class DecoderSpec(TaskSpec):
    """The base of every task of a causal language model. Its loss is next-token prediction."""

    encoder: ClassVar[type[Encoder]] = LanguageEncoder
    options = (
        *GENERATION_OPTIONS,
        "router_aux_loss_coef",
        "fused_kernels",
        "torch_compile",
        "eval_metrics",
        *options_in("Images"),
    )
    model_kind, peft_task_type = "a causal language model", "CAUSAL_LM"
    is_decoder = True

    def make_encoder(self, source: ModelSource, options: RunConfig, **own: Any) -> Encoder:
        return super().make_encoder(source, options, processor=source.processor, **own)

    def check_trainable(self, spec: ModelSpec) -> None:
        options = spec.options
        for given in options.eval_metrics:
            TextScorer.of(given, options)
        if options.eval_metrics and options.validation_split and not self.samples:
            raise UserError(
                "--eval_metrics reads its rows from --eval_dataset, not from --validation_split\n"
                "Put the held-out rows in a file of their own."
            )

    def model_classes(self, config: Any) -> Sequence[str]:
        # For some multimodal models the causal class is the text model alone.
        multimodal = ["ImageTextToText"] if hasattr(config, "vision_config") else []
        return multimodal if config.is_encoder_decoder else [*multimodal, "CausalLM"]

    def build(self, context: TaskContext) -> CollatingTask:
        smoothing = context.spec.options.label_smoothing_factor
        if context.path is None:  # An XLA device has none.
            return BucketedLM(Padding.of(context.model, context.device), smoothing)
        weight = router_loss_weight(context.model, context.spec)
        return CausalLM(context.path, context.device, weight, smoothing)

    def flop_counter(self, spec: ModelSpec, model: Any) -> Callable[[Sequence[Any]], float]:
        return DecoderFlops(model, TowerCost.of(model, spec).flops)

    def trace_sample(
        self, corpus: Corpus, path: ForwardPath | None, tokens: Callable[[int], Any]
    ) -> TraceSample:
        return decoder_sample(tokens(corpus.shape.longest), path, summed=True)

    def plain_losses(self, plain: PlainModel, example: Any) -> Tensor:
        return plain.next_token_losses(example)[0]

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        smoothing = plain.spec.options.label_smoothing_factor
        losses, router_loss = plain.next_token_losses(example, smoothing)
        return (losses + router_loss).sum() / sum(one.num_targets for one in step)


@register_task
class CausalLMSpec(DecoderSpec):
    name = "causal_lm"
    options = (*DecoderSpec.options, *options_in("Supervised fine-tuning"))

    def adapted(self, corpus: Corpus) -> Corpus:
        options = corpus.encoder.options
        if not (alpha := options.neftune_noise_alpha):
            return corpus
        return replace(corpus, training=WithNoise(corpus.training, alpha, options.seed))

    def recognises_row(self, fields: Any, options: RunConfig, is_encoder: bool) -> bool:
        return Recogniser(options).is_row(fields)


def decoder_sample(ids: Any, path: ForwardPath | None, summed: bool) -> TraceSample:
    assert path is not None
    targets = _TARGETS_TRACED if path.chunked_head else len(ids)
    example = Example.of(ids, untrained=max(1, len(ids) - targets))

    def loss(model: Any) -> Tensor:
        batch = path.collate([example], torch.device("cpu"))
        return path.losses(model, batch, summed=summed).cross_entropy.sum()

    return loss, len(ids), example.num_targets
