"""These are the upper limits on inputs. docs/limits.md lists them for users."""

CONFIG_BYTES = 1_000_000  # of a run file, a DeepSpeed config or a chat template
NESTING = 50  # levels, in a config or a row
LINE_CHARACTERS = 2**24  # of a data file
JSON_DOCUMENT_CHARACTERS = 2**31  # of a data file that has to be parsed in one piece
MESSAGES = 2_000  # in a conversation, which is rendered again for each of its turns
TEMPLATE_SECONDS = 10  # to render one conversation once
IMAGE_PIXELS = 80_000_000
WORLD_SIZE = 2**16
PROCESSES = 1024  # that one option starts on a machine
BATCH_SIZE = 2**20  # examples
GENERATIONS = 1024  # of one prompt
LORA_RANK = 2**14
TOKENS = 2**24  # in one example or one reply
COUNT = 10**9  # of epochs, and of what a command's own flags count
SECONDS = 10**8  # of a duration: about three years

_TEXT_CHARACTERS = 2**22
_CHARACTERS_PER_TOKEN = 8


def text_characters(max_length: int) -> int:
    """Return the most text that a row may have. A tokenizer needs about 350 bytes a character."""
    return max(_TEXT_CHARACTERS, _CHARACTERS_PER_TOKEN * max_length)
