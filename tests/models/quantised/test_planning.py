import json

import pytest

from benchmarks import architectures
from dstrain import cli

GIB = 2**30


def plan(capsys, config, folder, options):
    config.save_pretrained(folder)
    arguments = f"--model_name_or_path {folder} --max_length 2048 --json {options}"
    status = cli.main(["plan", *arguments.split()])
    output = capsys.readouterr()
    return status, json.loads(output.out), output.err


def test_a_run_that_does_not_fit_is_told_of_qlora_which_fits_8b_in_12_gb(capsys, tmp_path):
    llama, card = architectures.llama_8b(), "--gpu RTX3060 --use_peft"
    status, unasked, said = plan(capsys, llama, tmp_path, card)
    assert status == 2 and unasked["memory"]["peak_bytes"] > 15 * GIB
    flags = said.rpartition("For that, pass ")[2].strip().removesuffix(".").replace(" and ", " ")
    assert flags == "--load_in_4bit --gradient_checkpointing auto"
    status, qlora, _ = plan(capsys, llama, tmp_path, f"{card} {flags}")
    peak = qlora["memory"]["peak_bytes"] / GIB
    assert status == 0 and peak < 11.5 and f"QLoRA needs about {peak:.1f} GiB" in said
    # 6.98e9 weights of 4.127 bits, 1.05e9 in bf16, and an adapter of 41.9e6 with AdamW's state
    states = 6.979e9 * 4.127 / 8 + 1.051e9 * 2 + 41.94e6 * 16
    assert qlora["memory"]["model_state_bytes"] == pytest.approx(states, rel=0.002)


@pytest.mark.slow
def test_70b_fits_on_two_48_gb_cards(capsys, tmp_path):
    options = "--gpu A6000 --world_size 2 --ds_config zero3 --gradient_checkpointing"
    options += " --use_peft --load_in_4bit"
    status, planned, _ = plan(capsys, architectures.llama_70b(), tmp_path, options)
    assert status == 0 and 18 * GIB < planned["memory"]["peak_bytes"] < 47 * GIB
