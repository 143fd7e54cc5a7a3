"""--push_to_hub, with the real client and a stand-in for the hub."""

import functools
import os
import shutil
from unittest import mock

import pytest

from dstrain import UserError
from tests.rig.hub import READ_TOKEN, WRITE_TOKEN, Hub, Repository
from tests.rig.pool import Pool
from tests.rig.runs import train_with

MODEL = {
    *("README.md", "config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory, private_cache):
    """The client reads HF_ENDPOINT as it is imported, so it needs a process of its own."""
    hub, pool = Hub(), Pool(1, "spawn")
    variables = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path_factory.mktemp("home")),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_XET": "1",
    }
    with mock.patch.dict(os.environ, variables):
        os.environ.pop("HF_TOKEN_PATH", None)
        pool.call(int)
    yield hub, pool
    pool.close()
    hub.shutdown()


@pytest.fixture
def hub(served):
    served[0].repositories, served[0].is_full = {}, False
    return served[0]


def logged_in(token):
    return mock.patch.dict(os.environ, HF_TOKEN=token, HUGGING_FACE_HUB_TOKEN="")


@pytest.fixture
def push(served, hub, job, tmp_path):
    pool = served[1]

    def run(token=WRITE_TOKEN, **changes):
        options = job | {"output_dir": tmp_path / "out", "max_steps": 2, "push_to_hub": True}
        assert pool.call(os.getenv, "HF_ENDPOINT") == [hub.url]
        try:
            return pool.call(train_with, options | changes, [functools.partial(logged_in, token)])
        finally:
            run.output = pool.output

    return run


def test_the_model_and_its_card_go_up_and_nothing_else(push, hub, tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "notes.json").write_text("{}")
    push(hub_private_repo=True)
    repository = hub.repositories["tester/out"]
    assert repository.private
    assert repository.files == {name: (folder / name).read_bytes() for name in MODEL}
    assert f"Uploaded to {hub.url}/tester/out" in push.output
    written = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert WRITE_TOKEN.encode() not in written + push.output.encode()

    push(max_steps=3)
    assert b"**Steps:** 3" in repository.files["README.md"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": ""}, "needs an account on the hub\nRun `hf auth login`"),
        ({"token": "hf_expired"}, "refuses this token"),
        ({"token": READ_TOKEN}, "refuses this token"),
        ({"token": READ_TOKEN, "hub_model_id": "public"}, "refuses this token"),
        ({"hub_model_id": "others/model"}, "refuses this token"),
        ({"hub_model_id": "a/b/c"}, "a/b/c cannot be a name on the hub"),
        ({"hub_model_id": "public", "hub_private_repo": True}, "exists and is public"),
        ({"push_to_hub": False, "hub_model_id": "x"}, "--hub_model_id needs --push_to_hub"),
    ],
)
def test_what_would_stop_the_upload_shows_before_training(push, hub, tmp_path, options, message):
    hub.repositories["tester/public"] = Repository()
    with pytest.raises(UserError, match=message):
        push(**options)
    assert not (tmp_path / "out").exists()


def test_a_failed_upload_loses_nothing_and_a_rerun_sends_it(push, hub, tmp_path):
    hub.is_full = True
    with pytest.raises(UserError, match="upload failed.*\nThe model is whole in"):
        push(hub_model_id="tester/named")
    assert not hub.repositories["tester/named"].files
    hub.is_full = False
    shutil.rmtree(tmp_path / "out/checkpoint-2")
    push(hub_model_id="tester/named")
    assert "step 1/2" not in push.output
    assert hub.repositories["tester/named"].files.keys() == MODEL


def test_an_earlier_models_files_go_and_its_owners_stay(push, hub, model, tmp_path):
    source = shutil.copytree(model, tmp_path / "source")
    (source / "LICENSE").write_text("The source's")
    kept = {"README.md": b"# Mine", "LICENSE": b"Mine"}
    old = {"config.json": b"{}", "model-00001-of-00002.safetensors": b"old"}
    old |= {"special_tokens_map.json": b"{}"}
    hub.repositories["tester/out"] = repository = Repository(files=kept | old)
    push(use_peft=True, model_name_or_path=source)
    assert repository.files.items() >= kept.items()
    assert "adapter_model.safetensors" in repository.files
    assert not repository.files.keys() & old.keys()
    assert "README.md that dstrain did not write" in push.output


def test_only_a_finished_real_run_is_uploaded(push, hub):
    push(fast_dev_run=True)
    assert not hub.repositories
    push(max_time="0.001s")
    assert not hub.repositories["tester/out"].files
