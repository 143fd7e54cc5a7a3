"""Detect how a chat template ends a reply, and so at which tokens the model must stop."""

import functools
import re
from collections.abc import Collection
from typing import NamedTuple

from dstrain.data.chat import probes
from dstrain.data.chat.conversation import shared_length
from dstrain.data.chat.renderer import Renderer
from dstrain.data.chat.tool_formats import ToolFormat


class Ending(NamedTuple):
    stop: str  # the token that the model generates last
    trailer: str = ""  # what the template writes after it, when the conversation ends there
    missing: str | None = None  # the text to add, stop included, if the template omits it


class Endings:
    def __init__(self, render: Renderer, tools: ToolFormat) -> None:
        tokenizer = render.tokenizer
        self._render, self._tools, self._eos = render, tools, tokenizer.eos_token or ""
        added = tokenizer.added_tokens_decoder.items()
        self.ids = {token.content: id_ for id_, token in added if token.content.strip()}

        exchange = [probes.ASKING, probes.ANSWERING]
        text, longer = render.probe(exchange), render.probe([*exchange, probes.ASKING_AGAIN])
        thinking = render.probe([probes.ASKING, probes.ANSWERING | probes.THINKING])
        # A token between the reasoning and the answer, as gpt-oss's <|end|>, cannot be a stop.
        self._inner = self._tokens_between(thinking, probes.THOUGHT, probes.ANSWER)
        following = longer.partition(probes.ANSWER)[2].partition(probes.FOLLOW_UP)[0]
        self.of_text = self._ending_of_text(text, following)
        # A different token may end the same turn once it is history.
        earlier = self._tokens_in(following)[:1] if self.of_text.stop not in following else []
        self._earlier = [match[0] for match in earlier if self.of_text.missing is None]

    @property
    def is_plain_text(self) -> bool:
        """Tell whether a reply ends in text that is not one token, so that nothing stops there."""
        return bool(self.of_text.stop) and self.of_text.stop not in self.ids

    @functools.cached_property
    def of_call(self) -> Ending:
        first, second = probes.ARGUMENTS
        turn = [probes.ASKING, probes.calling()]
        tail = self._tools.probe(turn).partition(first)[2]
        if not tail or (self.of_text.missing is None and self.of_text.stop in tail):
            return self.of_text
        parallel = self._tools.probe([probes.ASKING, probes.calling(2)])
        inner = self._inner | self._tokens_between(parallel, first, second)
        if self.of_text.missing is None and (closing := self._tokens_in(tail, but=inner)):
            return Ending(closing[-1][0], tail[closing[-1].end() :])
        longer = self._tools.probe([*turn, probes.RETURNING])
        following = longer.partition(first)[2].partition(probes.RESULT)[0]
        return self._opening_of_next_turn(tail, following)

    @functools.cached_property
    def stops(self) -> list[str]:
        """Return each token that ends a reply. The first ends one without tool calls."""
        earlier = (token for token in self._earlier if token not in self._inner)
        tokens = dict.fromkeys((self.of_text.stop, self.of_call.stop, *earlier))
        return [token for token in tokens if token in self.ids]

    def closed(self, text: str, has_calls: bool) -> tuple[str, str]:
        """Return a conversation's text through the stop token of its last turn, and that token."""
        stop, trailer, missing = self.of_call if has_calls else self.of_text
        if missing is None:
            if text.endswith(stop + trailer):
                return text.removesuffix(trailer), stop
            # The row's variables can choose another token, as Llama 3.1's builtin_tools do.
            stripped = text.removesuffix(trailer).rstrip()
            if written := [token for token in self.ids if stripped.endswith(token)]:
                return stripped, max(written, key=len)
        elif text.endswith(missing):
            return text, stop
        return text + (missing or stop), stop

    def terminators(self, stop: str) -> re.Pattern[str]:
        """Return a pattern for what may end an earlier turn, given what ends it as the last one."""
        return _any_of({stop, *self.stops, *self._earlier} - {""})

    def _ending_of_text(self, text: str, following: str) -> Ending:
        between, found, tail = text.partition(probes.QUESTION)[2].partition(probes.ANSWER)
        if not found:
            return Ending(self._eos)
        if closing := self._tokens_in(tail, but=self._inner):
            # What only the last turn gets, as Phi-3's EOS, is not generated.
            common = [match for match in closing if match.end() <= shared_length(tail, following)]
            # Among several, prefer the EOS, and then the token that ends the user's turn too.
            best = max(common or closing, key=lambda m: (m[0] == self._eos, m[0] in between))
            return Ending(best[0], tail[best.end() :])
        if tail.strip():
            return Ending(tail.strip(), tail[len(tail.rstrip()) :])
        return self._opening_of_next_turn(tail, following)

    def _opening_of_next_turn(self, tail: str, following: str) -> Ending:
        """End a turn with the next role's marker, as GLM does, or else with an added EOS."""
        rest = following.removeprefix(tail) if following.startswith(tail) else ""
        for match in self._tokens_in(rest, but=self._inner)[:1]:
            if not rest[: match.start()].strip():
                return Ending(match[0], missing=rest[: match.end()])
        return Ending(self._eos, missing=self._eos)

    def _tokens_in(self, text: str, but: Collection[str] = ()) -> list[re.Match[str]]:
        present = [token for token in self.ids if token in text]
        return [match for match in _any_of(present).finditer(text) if match[0] not in but]

    def _tokens_between(self, text: str, first: str, last: str) -> set[str]:
        between, found, _ = text.partition(first)[2].partition(last)
        return {match[0] for match in self._tokens_in(between)} if found else set()


def _any_of(tokens: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
