"""A source of rows may be written as a mapping, which holds the settings of that source alone."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from dstrain.core.errors import suggest


class SourceEntry(BaseModel):
    """One item of `dataset` or `eval_dataset`. Its settings win over the run's options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    path: str = Field(min_length=1)
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    data_dir: str | None = None
    data_files: str | list[str] | None = None
    max_samples: PositiveInt | None = None
    image_folder: str | None = None
    # Each of these maps the name that dstrain reads to the data's own.
    columns: dict[str, str] = {}  # The value may also be a Jinja template over the row.
    message_keys: dict[str, str] = {}
    roles: dict[str, str | list[str]] = {}

    @property
    def loading_arguments(self) -> dict[str, Any]:
        """Return the settings that only `datasets.load_dataset` can apply."""
        return self.model_dump(include={"revision", "data_dir", "data_files"}, exclude_none=True)


def checked_entry(written: dict[str, Any]) -> dict[str, Any]:
    """Return the entry with its values typed, or raise ValueError with what is wrong."""
    try:
        given = {key: value for key, value in written.items() if value is not None}
        return SourceEntry.model_validate(given).model_dump(exclude_defaults=True)
    except ValidationError as error:
        detail = error.errors()[0]
        key = str(detail["loc"][0])
        if detail["type"] == "extra_forbidden":
            raise ValueError(
                f"has the key {key}; {suggest(key, SourceEntry.model_fields)}"
            ) from None
        raise ValueError(f"has no valid {key}: {detail['msg'].lower()}") from None


def path_of(source: Any) -> Any:
    """Return an entry's path, and any other source as it is."""
    return source["path"] if type(source) is dict else source
