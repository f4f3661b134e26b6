"""The base of each table in the settings file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A mistyped key is an error, not a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
