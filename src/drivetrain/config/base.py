"""The base class and the field types of all sections. Their docstrings become the config reference and `--help`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from drivetrain.remote.urls import Url, is_url


def _hide_credentials(given: Any, validate: Callable[[Any], str]) -> str:
    name = validate(given)
    return Url(given if isinstance(given, Url) else name) if is_url(name) else name


Name = Annotated[str, Field(min_length=1), WrapValidator(_hide_credentials)]
"""A name or a path. If it is a URL, it becomes a `Url`, whose text has no credentials."""


def _not_a_url(name: str) -> str:
    if is_url(name):
        raise ValueError("expected a local path, and not a URL")
    return name


LocalPath = Annotated[Name, AfterValidator(_not_a_url)]


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = BeforeValidator(as_list)


class ConfigSection(BaseModel):
    """The base of every table in a config. It is immutable, and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    alternatives: ClassVar[tuple[str, ...]] = ()
    """Keys that set the same thing: a later file or flag replaces the other, and one file cannot give both."""

    enabled_by: ClassVar[tuple[str, str] | None] = None
    """A key without which the section's others have no effect, and the error for giving only those."""

    @model_validator(mode="after")
    def _is_enabled(self) -> Self:
        if self.enabled_by and not getattr(self, self.enabled_by[0]) and self != type(self).model_construct():
            raise ValueError(self.enabled_by[1])
        return self

    @model_validator(mode="after")
    def _one_alternative(self) -> Self:
        given = [key for key in self.alternatives if attrgetter(key)(self) is not None]
        if len(given) > 1:
            raise ValueError(f"give {' or '.join(given)}, not both")
        return self
