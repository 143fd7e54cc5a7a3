"""Saying why a model could not be read, in words that name the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import errors as hub_errors

from dstrain.errors import UserError, first_line


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a malformed folder
        raise UserError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in _causes(error))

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
    if _is_hub_unreachable(error):
        return (
            f"{name} is not a folder, is not in the cache, and could not be had from the hub\n"
            "Check --model_name_or_path and the connection."
        )
    if "trust_remote_code" in str(error):
        return (
            f"{name} comes with Python code of its own\nIf you trust it, pass --trust_remote_code."
        )
    return f"cannot read the model {name}: {first_line(error)}\nCheck --model_name_or_path."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_hub_unreachable(error: BaseException) -> bool:
    offline = (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled)
    return any(isinstance(cause, offline) for cause in _causes(error))
