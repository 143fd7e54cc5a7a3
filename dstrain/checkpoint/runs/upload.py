"""Implements --push_to_hub, which uploads the final model and its card and nothing else."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from dstrain.checkpoint.card import CARD, is_written_by_hand
from dstrain.checkpoint.exporter import is_part_of_a_model, may_replace
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice, say

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


def prepare_upload(options: RunConfig) -> None:
    """Create the repository before training, and check that this account can write to it."""
    if not options.push_to_hub:
        return
    with _explained("--push_to_hub cannot work", "Check the connection, or leave the option out."):
        name = _repository(options)
        if options.fast_dev_run:
            return
        hub.create_repo(name, private=options.hub_private_repo or None, exist_ok=True)
        hub.auth_check(name, write=True)
        if options.hub_private_repo and not hub.model_info(name).private:
            raise UserError(
                f"--hub_private_repo is given, but {name} exists and is public\n"
                "Make it private on the hub, or give another --hub_model_id."
            )


def upload(options: RunConfig, folder: RunFolder) -> None:
    """Upload the model in one commit, so that the repository never holds half of it."""
    if not options.push_to_hub or options.fast_dev_run:
        return
    record = folder.record()
    if not (names := record.get("model_files")):
        raise UserError(
            f"{folder.path} does not record which of its files are the model\n"
            "Write the model to a new folder with `dstrain export`, and send that with `hf upload`."
        )
    again = f"The model is whole in {folder.path}. Run the same command to try the upload again."
    with _explained("the upload failed", again):
        name = _repository(options)
        remote = hub.list_repo_files(name)
        names = [file for file in names if file not in remote or may_replace(file)]
        if _may_send_card(folder.path / CARD, name, remote):
            names.append(CARD)
        additions = [hub.CommitOperationAdd(file, folder.path / file) for file in names]
        # An earlier model's weights or tokenizer files would be loaded beside these, or instead.
        stale = [file for file in remote if is_part_of_a_model(file) and file not in names]
        hub.create_commit(
            name,
            [*additions, *map(hub.CommitOperationDelete, stale)],
            commit_message=f"Upload the model of step {record['final_step']}",
        )
    say(f"Uploaded to {hub.constants.ENDPOINT}/{name}.")


def _repository(options: RunConfig) -> str:
    name = options.hub_model_id or Path(str(options.output_dir)).resolve().name
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UserError(
            f"{name} cannot be a name on the hub\n"
            "Give a --hub_model_id such as my-model or my-team/my-model."
        ) from None
    if not hub.get_token():
        raise UserError(f"--push_to_hub needs an account on the hub\n{_LOG_IN}")
    # The hub limits the rate of `whoami` strictly.
    return name if "/" in name else f"{hub.whoami()['name']}/{name}"


def _may_send_card(card: Path, name: str, remote: list[str]) -> bool:
    if CARD not in remote or not card.is_file() or is_written_by_hand(card):
        return card.is_file()
    with tempfile.TemporaryDirectory() as scratch:
        if not is_written_by_hand(Path(hub.hf_hub_download(name, CARD, local_dir=scratch))):
            return True
    notice(f"{name} has a {CARD} that dstrain did not write, which stays as it is")
    return False


@contextmanager
def _explained(heading: str, fix: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Hub, HTTP and disk errors have no common base class.
        cause = re.sub(r"\?\S+", "", first_line(error))  # Upload URLs carry a signature.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403):
            cause, fix = f"the hub refuses this token ({cause})", f"{_LOG_IN} {fix}"
        raise UserError(f"{heading}: {cause}\n{fix}") from None
