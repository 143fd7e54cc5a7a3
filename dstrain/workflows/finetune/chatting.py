"""A conversation with a model, for `dstrain chat`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from dstrain.config.options import TASK_NAMES, RunConfig
from dstrain.core import limits
from dstrain.core.distributed.ranks import join_as_asked
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice, say
from dstrain.core.process import library_call, quiet_transformers
from dstrain.core.protocols import Inference
from dstrain.core.tensors import DTYPES
from dstrain.data.chat import ChatTemplate, Conversation, Message
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import Example
from dstrain.data.rows import BadRow, Bookmark, Row
from dstrain.models.generation import Generator, Request
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource
from dstrain.workflows.build import build_backend
from dstrain.workflows.finetune.inputs import plan_to_score
from dstrain.workflows.finetune.predicting import build_generator
from dstrain.workflows.finetune.prepared import PreparedModel
from dstrain.workflows.finetune.selection import Asked, selected, with_model

_REPLY_TOKENS = 1024  # The default; it is capped at half of the model's context length.


@dataclass
class History:
    """The turns so far, from which the prompt for the next is made."""

    tokenizer: Any
    longest_prompt: int
    system: str | None
    variables: dict[str, Any] = field(default_factory=dict)  # for the chat template
    turns: list[Message] = field(default_factory=list)
    encoder: Encoder | None = None  # A model that takes images has one, which makes its prompts.
    images: list[str] = field(default_factory=list)  # They go with the next message.

    def attach(self, path: str) -> None:
        self._prompt([{"role": "user", "content": "", "images": [path]}])  # This checks it.
        self.images.append(path)

    def prompt_for(self, text: str) -> Example:
        """Return the prompt, and forget the oldest exchanges if it would be too long."""
        for start in range(0, len(self.turns) + 1, 2):
            tokens = self._prompt([*self.turns[start:], self._asking(text)])
            if len(tokens) <= self.longest_prompt:
                break
        else:
            raise UserError(
                f"this message makes a prompt of {len(tokens):,} tokens, and "
                f"{self.longest_prompt:,} fit\n"
                "Shorten it or the system prompt, or leave it more room with --max_new_tokens."
            )
        if start:
            del self.turns[:start]
            notice(
                f"the conversation has outgrown {self.longest_prompt:,} tokens, so the model no "
                f"longer sees its oldest {start // 2} exchange(s)"
            )
        return tokens

    def add(self, text: str, reply: str) -> None:
        self.turns += [self._asking(text), {"role": "assistant", "content": reply}]
        self.images = []

    def _asking(self, text: str) -> Message:
        return {"role": "user", "content": text} | ({"images": self.images} if self.images else {})

    def _prompt(self, turns: list[Message]) -> Example:
        if self.encoder:
            row = Row(
                "the message", {"messages": [*self._system, *turns], "images": []}, Bookmark()
            )
            return cast(Example, self.encoder.encode([row]).examples[0])
        ids = self.tokenizer.encode(self.render(turns), add_special_tokens=False, verbose=False)
        return Example.of(ids, untrained=len(ids))

    @property
    def _system(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def render(self, turns: list[Message]) -> str:
        if self.encoder:
            return str(self.tokenizer.decode(self._prompt(turns).model_ids.tolist()))
        system = self._system
        try:
            return ChatTemplate(self.tokenizer).prompt(
                Conversation([*system, *turns], (), self.variables)
            )
        except BadRow as problem:
            fix = "Leave --system out, or set" if system else "Set"
            raise UserError(f"{first_line(problem)}\n{fix} --chat_template_path.") from None


@dataclass
class Chat:
    history: History
    _generator: Generator
    _engine: Inference
    _replies: int = 0

    def reply(self, text: str, write: Callable[[str], None]) -> bool:
        """Pass the reply to `write` as it comes. Return whether it ended before the limit."""
        prompt = self.history.prompt_for(text)
        request = Request(prompt.input_ids, self._replies, prompt.images)
        self._replies += 1
        pieces: list[str] = []

        def keep(piece: str) -> None:
            pieces.append(piece)
            write(piece)

        try:
            return self._engine.infer(partial(self._generator.stream, request=request, write=keep))
        finally:  # The history is what the user saw, even of a reply that was interrupted.
            self.history.add(text, "".join(pieces))


@contextlib.contextmanager
def open_chat(model: str | None, system: str | None, options: dict[str, Any]) -> Iterator[Chat]:
    """Open a chat with a model, an adapter, a checkpoint, a run's folder or a run file."""
    asked = _asked(model, options)
    if join_as_asked(asked.options).size > 1:
        raise UserError("chat runs in one process\nStart it without a launcher.")
    with library_call(asked.options) as ranks, selected("chat", asked, ranks) as selection:
        spec = _open_chat_model(selection.options, selection.model)
        longest_prompt, _ = spec.source.generation_limits(spec.options)
        system, variables = system or spec.options.system_prompt, spec.options.chat_template_kwargs
        history = History(spec.source.tokenizer, longest_prompt, system, variables)
        if spec.reads_images:
            encoder = spec.task.make_encoder(spec.source, spec.options)
            history.encoder = replace(encoder, is_predicting=True, max_length=limits.TOKENS)
        # Try the template before the weights load: it may refuse or drop a system prompt.
        first_prompt = history.render([{"role": "user", "content": "?"}])
        if system and system.strip() not in first_prompt:
            raise UserError(
                f"the chat template of {selection.model} leaves the system prompt out\n"
                "Leave --system out, or set --chat_template_path."
            )
        plan = plan_to_score(spec, len(history.prompt_for("?")), ranks)
        backend = build_backend(plan, ranks)
        spec.source.fetch_weights()
        # Load in the plan's precision, unlike scoring, which keeps fp32 weights as training does.
        loaded, _ = ModelLoader(spec, backend.placement())(DTYPES[plan.precision])
        prepared = PreparedModel(spec, loaded, backend.inference(loaded), plan, ranks)
        generator = build_generator(prepared, follows_model=True)
        say(f"Decoding   {generator.describe()}")
        yield Chat(history, generator, prepared.engine)


def _asked(model: str | None, options: dict[str, Any]) -> Asked:
    if model is None:
        return Asked.of(None, options)
    path = Path(model).expanduser()
    if path.exists() or path.suffix in (".yaml", ".yml", ".json"):
        return Asked.of(path, options)
    return Asked.of(None, with_model(options, model))


def _open_chat_model(options: RunConfig, name: str) -> ModelSpec:
    quiet_transformers()
    source = ModelSource.open(options)
    if source.classes or source.is_encoder or source.config.is_encoder_decoder:
        raise UserError(f"{name} is not a causal language model\nUse `dstrain predict`.")
    processor = source.processor if source.processor and source.processor.is_available else None
    if not (source.tokenizer.chat_template or (processor and processor.own.chat_template)):
        raise UserError(
            f"{name} has no chat template, so it is not known how to put a conversation to it\n"
            "Name a chat model, give --chat_template_path, or use `dstrain predict` for plain text."
        )
    reply = options.max_new_tokens or min(_REPLY_TOKENS, (source.positions or 2**31) // 2)
    lengths = {"max_new_tokens": reply, "max_length": source.positions or 2**31}
    options = options.with_options(lengths | {"task": TASK_NAMES[0]})
    spec = ModelSpec(source, options, reads_images=bool(processor))
    spec.check()
    return spec
