"""From a config as its user wrote it to one in today's spelling that dstrain can run."""

from dstrain.config.ds.ds_config import Document
from dstrain.config.ds.features import screen_features
from dstrain.config.ds.legacy import translate
from dstrain.config.ds.schema import check_keys
from dstrain.core.errors import UserError


def checked(written: Document) -> Document:
    document = written.copy()
    problems = translate(document)
    mistyped = check_keys(document)
    problems += mistyped or screen_features(document)  # screening relies on the types
    if problems:
        raise UserError.listing(f"{document.name} cannot be run as it is", problems)
    return document
