import importlib
import re
import shlex

import pytest

from docs.make_chart import chart
from docs.make_options import page
from dstrain import cli
from dstrain.config.run_file import read_run_file
from tests.rig.runs import DDP2, ROOT, metrics


def test_the_page_of_options_is_current():
    assert (ROOT / "docs/options.md").read_text() == page() + "\n", "run `make docs/options.md`"


def test_the_chart_is_current():
    assert (ROOT / "docs/speed.svg").read_text() == chart() + "\n", "run `make docs/speed.svg`"


def test_the_example_run_file_trains(train, job, tmp_path):
    options = read_run_file(ROOT / "examples/gsm8k.yaml")
    del options["output_dir"], options["dataset_config"]
    rows = tmp_path / "rows.csv"
    rows.write_text("question,answer\n" + "w1 w2,w3 w4\n" * 70)
    local = {"model_name_or_path": job["model_name_or_path"], "dataset": rows, "eval_dataset": rows}
    assert len(metrics(train(DDP2, options | local).output_dir)) == 3


def documented_commands():
    for file in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for block in re.findall(r"```sh\n(.*?)```", file.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if line.startswith("dstrain ") and "--version" not in line:
                    yield shlex.split(re.split(r" [<>] ", line)[0], comments=True)[1:]


@pytest.mark.parametrize(
    "words", list(documented_commands()), ids=lambda words: " ".join(words)[:60]
)
def test_a_documented_command_has_only_real_flags(words):
    command = "train" if words[0] in cli._TRL_COMMANDS else words[0]
    parser = importlib.import_module(f"dstrain.cli.{command}").parser()
    assert not parser.parse_known_args(words[1:])[1]


def anchors(file):
    headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "file", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda file: file.name
)
def test_links_lead_somewhere(file):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", file.read_text()):
        target = file.parent / path if path else file
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
