"""From a config as its user wrote it to one in today's spelling that dstrain can run."""

from dstrain.config.ds.ds_config import DSConfig
from dstrain.config.ds.features import screen_features
from dstrain.config.ds.legacy import translate
from dstrain.config.ds.schema import check_keys
from dstrain.core.errors import UserError


def checked(written: DSConfig) -> DSConfig:
    ds = written.copy()
    problems = translate(ds)
    mistyped = check_keys(ds)
    problems += mistyped or screen_features(ds)  # screening relies on the types
    if problems:
        raise UserError.listing(f"{ds.name} cannot be run as it is", problems)
    return ds
