import re
from pathlib import Path

import huggingface_hub
import pytest
from markdown_it import MarkdownIt

import dstrain
from dstrain.checkpoint.card import is_written_by_hand, model_card
from tests.rig.runs import DDP1


def card_of(**options):
    facts = {"total_steps": 9, "precision": "bf16", "data_fingerprint": "abc"}
    return model_card(facts | {"options": dstrain.RunConfig(**options).as_json()}, 4, False)


@pytest.mark.parametrize("use_peft", [False, True])
def test_the_card_has_the_base_data_and_options_and_its_snippet_runs(train, job, use_peft):
    folder = train(DDP1, job, max_steps=1, use_peft=use_peft).output_dir
    text = (folder / "README.md").read_text()
    assert f"**Base:** `{Path(job['model_name_or_path']).name}`" in text
    assert "**Data:** `rows.jsonl`" in text
    assert "| `weight_decay` | `0.1` |" in text
    assert str(Path(job["dataset"]).parents[1]) not in text
    names = {"name": folder}
    exec(re.search("```python\n(.*?)```", text, re.DOTALL)[1], names)
    assert type(names["model"]).__name__.startswith("Peft" if use_peft else "Llama")

    dstrain.export(folder, folder / "full", merge=use_peft)
    card = huggingface_hub.ModelCard.load(folder / "full/README.md")
    assert card.data.library_name == "transformers"
    assert card.data.base_model is None


def test_names_on_the_hub_are_in_the_metadata():
    text = card_of(model_name_or_path="team/base", dataset="team/rows,data/more.csv")
    metadata = huggingface_hub.ModelCard(text).data
    assert (metadata.base_model, metadata.datasets) == ("team/base", ["team/rows"])
    assert "**Steps:** 4 of 9" in text


def test_passwords_signatures_and_folders_stay_out():
    sources = ["s3://key:secret@bucket/a.jsonl?signature=secret", "/home/secret/b.jsonl"]
    text = card_of(model_name_or_path="/home/secret/base", dataset=sources, ref_model="/secret/r")
    assert "secret" not in text
    assert "**Data:** `a.jsonl`, `b.jsonl`" in text


def test_users_text_stays_text():
    text = card_of(model_name_or_path="m", dataset="<b>`x.csv", added_tokens="<|a|>,<i>")
    page = MarkdownIt().enable("table").render(text)
    assert "<b>" not in page and "<i>" not in page
    assert "<td><code>[&quot;&lt;|a|&gt;&quot;, &quot;&lt;i&gt;&quot;]</code></td>" in page


def test_a_card_is_renewed_until_the_user_edits_it(train, job, tmp_path):
    file, options = tmp_path / "README.md", job | {"output_dir": tmp_path}
    train(DDP1, options, max_steps=1)
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    train(DDP1, options, max_steps=2)
    assert "**Steps:** 2" in file.read_text()
    file.write_text(edited := file.read_text().replace("A model", "My model"))
    train(DDP1, options, max_steps=3)
    assert file.read_text() == edited


@pytest.mark.parametrize("content", [b"", b"# Mine\n", b"\xff\xfe#\x00"])
def test_any_other_readme_is_the_users(tmp_path, content):
    (tmp_path / "README.md").write_bytes(content)
    assert is_written_by_hand(tmp_path / "README.md")
