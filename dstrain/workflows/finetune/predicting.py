"""Predictions from a loaded model: for `predict`, for `chat` and for the samples of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dstrain.config.consistency import asks_to_sample
from dstrain.core.run_files import SAMPLES
from dstrain.data.corpus import Corpus
from dstrain.data.examples import IGNORED, Tokens, unpacked
from dstrain.data.images.references import readable
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.loop.callbacks.log_files import Samples
from dstrain.models.generation import Generator, Request
from dstrain.models.sampling import Sampling
from dstrain.models.tasks.references import References
from dstrain.models.vision.inputs import Vision
from dstrain.workflows.finetune import on_xla
from dstrain.workflows.finetune.prepared import PreparedModel
from dstrain.workflows.job import Job


class Predictor:
    """Generate or classify. Make this before the task, which may replace the attention."""

    def __init__(self, prepared: PreparedModel) -> None:
        self._prepared, options = prepared, prepared.spec.options
        self.generator: Generator | None = None
        self._predict: Callable[..., list[dict[str, Any]]]
        if prepared.spec.task.generates:
            self._predict = self.generator = build_generator(prepared)
        else:
            task: Any = prepared.build_task(References())
            self._predict = partial(task.predict, top_k=options.top_k)

    def __call__(
        self,
        examples: Sequence[Any],
        scheduler: MicroBatchScheduler,
        first_row: int = 0,
        on_micro_batch: Callable[[int], None] = lambda _: None,
    ) -> list[dict[str, Any]]:
        """Return each example's prediction, in order. Every rank must call this."""

        def predict(batch: list[Any]) -> list[dict[str, Any]]:
            predictions = self._prepared.engine.infer(partial(self._predict, examples=batch))
            on_micro_batch(len(batch))
            return predictions

        if self.generator:
            examples = [
                Request(one.prompt, row, one.images) for row, one in enumerate(examples, first_row)
            ]
            if not self.generator.can_batch(self._prepared.model, examples):
                scheduler = replace(scheduler, micro_size=1)
        return replace(scheduler, packed=False).map(predict, examples, self._prepared.ranks)


def build_generator(prepared: PreparedModel, follows_model: bool = False) -> Generator:
    """Return a generator. Its default is greedy, or with `follows_model` the model's own."""
    source, options, model = prepared.spec.source, prepared.spec.options, prepared.model
    if prepared.ranks.device.type == "xla":
        raise on_xla.refusal("generation")
    samples = asks_to_sample(options)
    if samples is None and follows_model:
        samples = model.generation_config.do_sample
    plan = prepared.plan
    longest_prompt, new_tokens = source.generation_limits(options)
    return Generator(
        source.tokenizer,
        new_tokens,
        longest_prompt,
        prepared.ranks.device,
        model.config._attn_implementation,
        in_lockstep=(plan.sharding.shards_weights or plan.mesh.expert.size > 1)
        and prepared.ranks.size > 1,
        sampling=Sampling.of(options, model.generation_config) if samples else None,
        vision=Vision.of(model, prepared.spec),
    )


def build_samples(
    predictor: Predictor, scheduler: MicroBatchScheduler, job: Job, corpus: Corpus
) -> Samples:
    """Return the callback that generates for the first rows of the first evaluation set."""
    rows = next(iter(corpus.evaluation.values()))
    count = min(len(rows), job.plan.options.eval_samples)
    examples = [unpacked([rows[index]])[-1] for index in range(count)]  # Take a row's last turn.
    tokenizer = corpus.encoder.tokenizer
    decode = tokenizer.decode
    return Samples(
        prompts=[readable(one.prompt, one.images, tokenizer) for one in examples],
        references=[decode(_reference(one).tolist(), skip_special_tokens=True) for one in examples],
        generate=lambda: [line["prediction"] for line in predictor(examples, scheduler)],
        path=job.folder.path / SAMPLES if job.ranks.is_main else None,
    )


def _reference(example: Any) -> Tokens:
    """Return the example's target tokens after its prompt."""
    if not example.replies:  # It is only a prompt.
        return np.zeros(0, np.int32)
    reply = example.replies[0]
    labels: Tokens = reply.labels[len(reply.prompt) if example.sequences else 0 :]
    return labels[labels != IGNORED]
