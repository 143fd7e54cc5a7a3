import os
import shutil
from functools import partial
from unittest import mock

from tests.rig.runs import DDP2, shipped, stop_after
from tests.rig.trackers import private_wandb

SECRET = "xK3-not-for-anyone"


def with_a_token():
    return mock.patch.dict(os.environ, HF_TOKEN=SECRET)


def test_no_file_and_no_message_holds_a_secret(train, job, tmp_path):
    folder = tmp_path / "out"
    options = job | {
        "output_dir": folder,
        "dataset": shutil.copy(job["dataset"], tmp_path / f"{SECRET}.jsonl"),
        "run_name": "https://me:a-password@store.invalid/run?sig=a-signature",
        "ds_config": shipped("zero0") | {"comet": {"enabled": True, "api_key": "a-comet-key"}},
        "report_to": "wandb,tensorboard",
        "wandb_tags": SECRET,
    }
    faults = [partial(private_wandb, tmp_path), with_a_token]
    train(DDP2, options, [*faults, *stop_after(2)])
    assert train(DDP2, options, faults).step == 5
    assert "https://***@store.invalid/run?sig=***" in train.output

    written = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    for secret in (SECRET, "a-password", "a-signature", "a-comet-key"):
        assert secret not in train.output
        assert not [file for file, content in written.items() if secret.encode() in content]
