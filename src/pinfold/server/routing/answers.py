"""An answer is declared once, and that declaration both builds its JSON and is its OpenAPI schema.

The models are never instantiated: validating the server's own data would only cost time.
"""

import functools
import json
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, create_model
from pydantic.alias_generators import to_camel
from starlette.responses import Response

from pinfold.model import records

Json = dict[str, Any]
R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")
T = TypeVar("T")

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_SENT_AS_NULL = frozenset({"exitCode", "next"})
"""The fields that are sent as null. Others are left out, since Vercel's JS client rejects null."""


def encode(document: object) -> bytes:
    """Encode JSON in ASCII, since Vercel's CLI corrupts a character that is split across chunks."""
    return _ENCODER.encode(document).encode()


def without_absent(**members: object) -> Json:
    return {name: value for name, value in members.items() if value is not None}


def json_response(document: Json, status: int = 200) -> Response:
    return Response(encode(document), status, media_type="application/json")


class Reader(Generic[R_co]):
    """A reader ties a field of a `Shape` to the function that reads its value from the record."""

    def __call__(self, get: Callable[[R_co], T], alias: str | None = None) -> T:
        return cast(T, Field(default_factory=cast(Any, get), alias=alias))


def _list_required(schema: Json, model: type[BaseModel]) -> None:
    """Tell OpenAPI which fields are always sent."""
    optional = {field.alias for field in model.model_fields.values() if field.default is None}
    schema["required"] = [
        key
        for key, field in schema["properties"].items()
        if key in _SENT_AS_NULL
        or not (key in optional or {"type": "null"} in field.get("anyOf", ()))
    ]


class Shape(BaseModel, Generic[R]):
    """A shape is an object inside an answer, built from a record of the type `R`.

    A field's value is the keyword of its name that `of` is given, or else what its `read(...)`
    returns, or else the record's attribute of its name. Docstrings become the HTTP reference.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        use_attribute_docstrings=True,
        ignored_types=(Reader,),
        json_schema_extra=_list_required,
    )

    def __class_getitem__(cls, record_type: Any) -> Any:
        """Ignore `R`, which is for mypy. A model for each would add seconds to the start."""
        return cls

    @classmethod
    def of(cls, record: R, **given: object) -> Self:
        """Build the object. It is a dict without attributes, typed so that mypy checks nesting."""
        built = {
            key: value
            for name, key, get in _getters(cls)
            if (value := given[name] if name in given else get(record)) is not None
            or key in _SENT_AS_NULL
        }
        return cast("Self", built)

    @classmethod
    def maybe(cls, record: R | None) -> Self | None:
        return None if record is None else cls.of(record)

    @classmethod
    def each(cls, found: Iterable[R]) -> list[Self]:
        return [cls.of(record) for record in found]


@functools.cache
def _getters(shape: type[BaseModel]) -> list[tuple[str, str, Callable[..., Any]]]:
    """List each field's name, JSON key and getter. What identifies the object comes first."""
    return [
        (name, field.alias or name, field.default_factory or attrgetter(name))
        for name, field in sorted(
            shape.model_fields.items(), key=lambda item: item[0] not in ("id", "name")
        )
    ]


class Answer:
    """An answer is the whole JSON body of a response. Call it with its members to build one.

    A member is declared by its type, or as `(type, None)` if it may be absent.
    """

    def __init__(self, name: str, /, **members: Any) -> None:
        config = ConfigDict(alias_generator=to_camel)
        self.model = create_model(name, __config__=config, **members)
        self._keys = {member: to_camel(member) for member in members}

    def __call__(self, status: int = 200, /, **members: object) -> Response:
        body = {self._keys[name]: value for name, value in members.items() if value is not None}
        return json_response(body, status)


class Reason(Shape[records.Reason]):
    """A reason says why something ended or failed: `code` to programs, `message` to people."""

    code: str
    message: str


class Pagination(Shape[records.Page[Any]]):
    """Pagination says how many items this page has. `next` is the next page's `cursor`, or null."""

    read = Reader[records.Page[Any]]()
    count: int = read(lambda page: len(page.items))
    next: str | None


ErrorAnswer = Answer("ErrorAnswer", error=Reason)
