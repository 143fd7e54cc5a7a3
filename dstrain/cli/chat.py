"""Talk to a model, an adapter, a checkpoint or the result of a run.

On a terminal, Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D or /exit leaves.
Otherwise each line of stdin is a message, and stdout holds only the replies. For a
vision-language model, the line /image PATH adds an image to the next message.
"""

import contextlib
import io
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TextIO

from dstrain.config.flags import Parser
from dstrain.config.options import options_with
from dstrain.config.traits import Trait
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice, say
from dstrain.core.logs.redaction import printable

if TYPE_CHECKING:
    from dstrain.workflows.finetune.chatting import Chat

_PROMPT = ">>> "
_IMAGE = "/image "
_HELP = {
    "do_sample": "Sample instead of taking the likeliest token. Default: as the model asks.",
    "max_new_tokens": "Most tokens in a reply. Default: 1024, or half the model's limit.",
    "model_name_or_path": "The same as MODEL, or another model than its run's result.",
    "seed": "Decides what is sampled. Default: 42.",
}


def parser() -> Parser:
    parser = Parser("chat", __doc__)
    parser.usage = "%(prog)s MODEL [--option VALUE ...]"
    forms = "A model or an adapter, on the hub or on disk; a checkpoint; a run's folder or file."
    parser.add_argument("model", nargs="?", metavar="MODEL", help=forms)
    parser.add_argument("--system", metavar="TEXT", help="The system prompt.")
    parser.add_options(options_with(Trait.CHAT), _HELP)
    return parser


def run(arguments: Sequence[str]) -> int:
    options, own = parser().parse_options(arguments)
    from dstrain.workflows.finetune.chatting import open_chat

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr), open_chat(own.model, own.system, options) as chat:
        (_converse if sys.stdin.isatty() else _answer_lines)(chat, replies)
    return 0


def _answer_lines(chat: "Chat", replies: TextIO) -> None:
    for line in sys.stdin:
        if line.strip():
            _reply(chat, line.rstrip("\r\n"), replies)
        else:
            print(file=replies, flush=True)


def _converse(chat: "Chat", replies: TextIO) -> None:
    say("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves.")
    while (text := _read_message(replies)) is not None and text.strip() != "/exit":
        if text.strip() == "/clear":
            chat.history.turns, chat.history.images = [], []
            say("The conversation is forgotten.")
        elif text.strip():
            try:
                _reply(chat, text, replies)
            except KeyboardInterrupt:
                print(file=replies, flush=True)
            except UserError as error:
                say(f"error: {error}")


def _read_message(replies: TextIO) -> str | None:
    """Read a message, or return None at Ctrl-D. Ctrl-C clears the line, or exits if it is empty."""
    import readline  # Importing it gives `input` line editing and a history.

    readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    say("")
    try:
        # `input` edits only if stdout is the terminal; otherwise its prompt goes to stderr.
        with contextlib.redirect_stdout(replies if replies.isatty() else sys.stderr):
            return input(_PROMPT)
    except EOFError:
        say("")
        return None
    except KeyboardInterrupt:
        if readline.get_line_buffer():
            return ""
        say("")
        raise


def _reply(chat: "Chat", text: str, replies: TextIO) -> None:
    def write(piece: str) -> None:
        replies.write(printable(piece))
        replies.flush()

    if chat.history.encoder and text.startswith(_IMAGE):
        chat.history.attach(text.removeprefix(_IMAGE).strip().strip("'\""))
        return
    has_ended = chat.reply(text, write)
    write("\n")
    if not has_ended:
        notice("the model had not stopped, so the reply was cut at --max_new_tokens")
