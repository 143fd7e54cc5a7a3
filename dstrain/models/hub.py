"""Turning errors from the Hugging Face hub and transformers into messages that name the fix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from dstrain.core.errors import UserError, first_line


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds of error for a malformed folder.
        raise UserError(_explain(name, error)) from error


def check_absent(name: str, commit: str, files: Sequence[str], what: str) -> None:
    """Raise if the hub is unreachable, which transformers mistakes for files that do not exist."""
    for file in files:
        # The cache remembers the files that the hub has said it lacks.
        if try_to_load_from_cache(name, file, revision=commit) is None:
            try:
                hf_hub_download(name, file, revision=commit)
            except hub_errors.LocalEntryNotFoundError:
                raise UserError(
                    f"the cache lacks the {what} of {name}, and the hub is out of reach\n"
                    f"Check the connection and HF_HUB_OFFLINE, or run `hf download {name}` on a "
                    "machine that has a connection and shares this cache."
                ) from None
            except hub_errors.HfHubHTTPError:
                continue


def _explain(name: str, error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if caused_by(hub_errors.GatedRepoError):
        return (
            f"{name} is gated, and this account has no access to it\n"
            f"Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        )
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"{name} has no such revision\nCheck --model_revision."
    if caused_by(hub_errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a model on the hub\n"
            "Check --model_name_or_path; for a private model, run `hf auth login`."
        )
    if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        return (
            f"{name} is not a folder, is not in the cache, and could not be had from the hub\n"
            "Check --model_name_or_path and the connection."
        )
    if "trust_remote_code" in str(error):
        return (
            f"{name} comes with Python code of its own\nIf you trust it, pass --trust_remote_code."
        )
    return f"cannot read the model {name}: {first_line(error)}\nCheck --model_name_or_path."
