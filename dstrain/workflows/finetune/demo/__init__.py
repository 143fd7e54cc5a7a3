"""This package is the default job, which teaches a small chat model about dstrain."""

from pathlib import Path

import torch
import transformers

from dstrain.config.options import RunConfig
from dstrain.config.planning.settings import Settings
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice, one_line, say
from dstrain.models.source import ModelSource
from dstrain.workflows.finetune.demo.stand_in import make_stand_in

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_FILE = Path(__file__).with_name("chat.jsonl")
QUESTION = "What is dstrain?"
_REPLY_TOKENS = 48


def is_model_available() -> bool:
    try:
        ModelSource.open(RunConfig(model_name_or_path=MODEL)).fetch_weights()
    except UserError:
        return False
    return True


def fill_in(settings: Settings, is_model_available: bool) -> Settings:
    """Add the demo's model and data, and its choice of whatever else the user left open."""
    say("No model and no data were given, so this is the demo: it teaches a model what dstrain is.")
    defaults: dict[str, object]
    if is_model_available:
        defaults = {"model_name_or_path": MODEL, "learning_rate": 4e-4, "num_train_epochs": 5}
    else:
        notice(
            f"there is no access to {MODEL} on the hub, so a small model is trained from scratch"
        )
        model = make_stand_in(CHAT_FILE)
        defaults = {"model_name_or_path": model, "learning_rate": 3e-3, "num_train_epochs": 50}
    options = settings.options
    if not (options.per_device_train_batch_size and options.gradient_accumulation_steps):
        defaults["global_batch_size"] = 8
    return settings.with_defaults(defaults | {"dataset": CHAT_FILE}, "the demo")


def show_replies(before: str, after: Path) -> None:
    """Print both models' replies. Plain transformers loads them, which also tests the export."""
    say(f"\nQuestion: {QUESTION}")
    say(f"Before:   {_reply(before)}")
    say(f"After:    {_reply(str(after))}")


def _reply(name: str) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    turns = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=_REPLY_TOKENS, do_sample=False)
    reply = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return one_line(reply)
