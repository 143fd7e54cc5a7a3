import contextlib
import io
import shutil
import subprocess
from importlib import metadata

import pytest

from dstrain.cli import main

ASK_BASH = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _dstrain
printf '%s\\n' "${COMPREPLY[@]}" """


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("completion")
    for shell in ("bash", "fish"):
        with contextlib.redirect_stdout(text := io.StringIO()):
            assert main(["completion", shell]) == 0
        (folder / shell).write_text(text.getvalue())
    return folder


@pytest.mark.parametrize("shell", ["bash", "fish"])
@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("dstrain tr", ["train"]),
        ("dstrain train run.yaml --learning_r", ["--learning_rate"]),
        ("dstrain train --precision fp", ["fp16", "fp32"]),
        ("dstrain plan --ds_config zero2", ["zero2", "zero2_offload"]),
        ("dstrain export --mer", ["--merge", "--merge_into"]),
        ("dstrain chat --sys", ["--system", "--system_prompt"]),
        ("dstrain completion z", ["zsh"]),
    ],
)
def test_the_shell_offers(scripts, shell, line, offers):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    command = {
        "bash": ["bash", "-c", ASK_BASH, scripts / shell, *line.split(" ")],
        "fish": ["fish", "--no-config", "-c", f"source {scripts / shell}; complete -C '{line}'"],
    }[shell]
    assert sorted(subprocess.check_output(command, cwd=scripts, text=True).split()) == offers


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"dstrain {metadata.version('dstrain')}\n"
