"""A base model that is taught a template and a stop token of its own stops in other programs.

docs/serving.md says how to install llama.cpp and its converter. The rows are model-written.
"""

import importlib.util
import shutil
import subprocess
import sys

import pytest
import transformers

from tests.rig import tiny
from tests.rig.launch import DSTRAIN, TIMEOUT_SECONDS
from tests.rig.runs import DDP1, train_with

pytestmark = [pytest.mark.hub, pytest.mark.slow]

# llama.cpp stops at <|im_end|> and other well-known tokens by their names, so this one is new.
STOP = "<|over|>"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima"}
QUESTION, ANSWER = "What is the capital of Japan?", "Tokyo."
LIMIT = 24


@pytest.fixture(scope="module")
def tuned(pools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    rows = [
        {"prompt": f"What is the capital of {country}?", "completion": f"{city}."}
        for country, city in CAPITALS.items()
    ]
    options = {
        "model_name_or_path": "HuggingFaceTB/SmolLM2-135M",
        "dataset": tiny.write_rows(folder / "rows.jsonl", rows),
        "wrap_in_chat_template": True,
        "chat_template_path": TEMPLATE,
        "added_tokens": STOP,
        "precision": "fp32",
        "global_batch_size": len(rows),
        # The new row of the head must move far, at a rate that would wreck the layers.
        "freeze": "model.layers",
        "learning_rate": 3e-3,
        "lr_scheduler_type": "constant",
        "max_steps": 8,
        "output_dir": folder / "out",
    }
    return pools[DDP1.ranks].call(train_with, options)[0].output_dir


def output_of(*command, text=""):
    done = subprocess.run(
        list(map(str, command)), input=text, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return done


def test_it_stops_in_transformers(tuned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    tokens = model.generate(**prompt, max_new_tokens=LIMIT, do_sample=False)
    assert tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]) == f" {ANSWER}{STOP}"


def test_it_stops_in_dstrain_chat(tuned):
    done = output_of(*DSTRAIN, "chat", tuned, "--max_new_tokens", LIMIT, text=QUESTION)
    assert done.stdout.strip() == ANSWER
    assert "--max_new_tokens" not in done.stderr


@pytest.mark.llama_cpp
@pytest.mark.skipif(
    not all(map(shutil.which, ("convert_hf_to_gguf.py", "llama-completion"))),
    reason="convert_hf_to_gguf.py and llama-completion are not both on the PATH",
)
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("gguf", "sentencepiece"))),
    reason="llama.cpp's converter needs the gguf and sentencepiece packages",
)
def test_it_stops_in_llama_cpp(tuned, tmp_path):
    file = tmp_path / "model.gguf"
    output_of(sys.executable, shutil.which("convert_hf_to_gguf.py"), tuned, "--outfile", file)
    chat = ("--jinja", "--single-turn", "--prompt", QUESTION, "--no-display-prompt")
    quickly = ("--temp", 0, "--predict", LIMIT, "--threads", 1, "--ctx-size", 256)
    done = output_of("llama-completion", "--model", file, *chat, *quickly, "--special")
    assert done.stdout.strip() == f"{ANSWER}{STOP} [end of text]"
