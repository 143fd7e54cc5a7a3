"""A model that cannot be trained is refused in a few words."""

import http.server
import json
import os
import shutil
import threading

import pytest
import transformers

from dstrain import RunConfig, UserError
from dstrain.models.source import ModelSource
from tests.rig.launch import DSTRAIN, run


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "not a valid JSON"),
        (
            lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}),
            "is quantised",
        ),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (
            lambda folder: os.truncate(folder / "model.safetensors", 5000),
            "model.safetensors is damaged",
        ),
        (
            lambda folder: edit_config(
                folder, model_type="mine", auto_map={"AutoConfig": "mine.Config"}
            ),
            "--trust_remote_code",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_folder(model, tmp_path, damage, message):
    damage(folder := shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(UserError, match=message):
        ModelSource.open(RunConfig(model_name_or_path=folder)).fetch_weights()


def test_max_length(model):
    source = ModelSource.open(RunConfig(model_name_or_path=model))
    assert (source.max_length(None), source.max_length(16)) == (128, 16)
    with pytest.raises(UserError, match="has 128 positions"):
        source.max_length(129)


def test_robertas_positions_start_after_its_padding(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    transformers.RobertaConfig(max_position_embeddings=66, num_hidden_layers=1).save_pretrained(
        folder
    )
    assert ModelSource.open(RunConfig(model_name_or_path=folder)).max_length(None) == 64


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        return


@pytest.mark.parametrize(
    ("name", "message"),
    [("org/gated", "is gated"), ("org/typo", "neither a folder nor a model on the hub")],
)
def test_the_hubs_refusals(job, tmp_path, name, message):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
        }
        try:
            ended = run(
                [*DSTRAIN, "train"], job | {"model_name_or_path": name}, tmp_path, variables
            )
        finally:
            hub.shutdown()
    assert ended.returncode == 2
    assert message in ended.stderr
    assert "hf auth login" in ended.stderr
    assert len(ended.stderr.splitlines()) == 2
