"""The options that a request may set, and their description in `/openapi.json`."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from unhaze import images
from unhaze.options import OPTION_GROUPS, Option, list_options
from unhaze.serve.errors import HttpError
from unhaze.serve.forms import IMAGE_FIELD

API_DESCRIPTION = (
    f"Send the photo as the request's body, or as the field `{IMAGE_FIELD}` of a multipart form. "
    "Options go in the query, or in other fields of that form. If the server has a token, send it in "
    'the header `Authorization: Bearer TOKEN`. Every error is `{"error": "the cause"}`.'
)


class EmptyQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt option must not be ignored


class ModelQuery(EmptyQuery):
    model: str | None = Field(None, description="A name from /v1/models.")


def _build_query_field(option: Option) -> Any:
    spec = option.spec
    return option.type, Field(
        option.default,
        ge=spec.minimum,
        le=spec.http_maximum or spec.maximum,
        description=spec.help,
        examples=_EXAMPLES.get(option.name),
    )


_OPTIONS = list_options(*OPTION_GROUPS)
_OPTION_NAMES = ["model", *(option.name for option in _OPTIONS)]
_EXAMPLES = {"format": list(images.MEDIA_TYPES)}  # the page offers these as choices
_MIN_NAME_SIMILARITY = 0.8

if TYPE_CHECKING:  # mypy does not accept a class that is built at run time as a type
    DehazeQuery = ModelQuery
else:
    DehazeQuery = create_model(
        "DehazeQuery",
        __base__=ModelQuery,
        **{option.name: _build_query_field(option) for option in _OPTIONS if option.spec.http},
    )


def merge_form_fields(
    query: EmptyQuery, raw_query: Mapping[str, str], fields: Sequence[tuple[str, bytes]]
) -> EmptyQuery:
    """Return `query` with the options in a multipart form's `fields` added.

    A field that only resembles an option is an error. Unrelated and empty fields, which HTML forms send,
    are ignored.
    """
    if not fields:
        return query
    values = dict(raw_query)
    for name, content in fields:
        if content and difflib.get_close_matches(name.lower(), _OPTION_NAMES, cutoff=_MIN_NAME_SIMILARITY):
            value = content.decode(errors="replace")
            if values.setdefault(name, value) != value:
                raise HttpError(422, f"{name}: given twice, with different values")
    try:
        return query.model_validate(values)
    except ValidationError as error:
        raise build_validation_error(error.errors()) from None


def build_validation_error(errors: Iterable[Mapping[str, Any]]) -> HttpError:
    messages = (
        f"{error['loc'][-1]}: {'unknown option' if error['type'] == 'extra_forbidden' else error['msg']}"
        for error in errors
    )
    return HttpError(422, "; ".join(messages))


class ServedModel(BaseModel):
    name: str
    family: str
    hash: str
    steps: int
    device: str
    default: bool


class ServedModels(BaseModel):
    models: list[ServedModel]


class Error(BaseModel):
    error: str


_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {"type": "object", "properties": {IMAGE_FIELD: _BINARY_SCHEMA}, "required": [IMAGE_FIELD]}
_ERROR_DESCRIPTIONS = {
    400: "No photo, or a damaged one.",
    401: "The bearer token is missing or wrong.",
    403: "The server has no token, and the request came through a proxy or names another host.",
    408: "The upload stalled.",
    413: "Past the limit on bytes or pixels.",
    415: "Not an image, or a kind that is not supported.",
    422: "An unknown option, or a value out of range.",
    429: "The queue is full. See Retry-After.",
    503: "No replica is ready. See Retry-After.",
}


def describe_photo_operation(*formats: str) -> dict[str, Any]:
    """Return the route arguments for an operation that takes a photo and returns one in any of `formats`."""
    body = {
        "application/octet-stream": {"schema": _BINARY_SCHEMA},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    }
    # The page names its downloads by "x-extensions".
    content = {
        images.MEDIA_TYPES[format]: {"schema": _BINARY_SCHEMA, "x-extensions": _list_extensions(format)}
        for format in formats
    }
    errors = {status: {"model": Error, "description": text} for status, text in _ERROR_DESCRIPTIONS.items()}
    return {
        "response_class": Response,
        "openapi_extra": {"requestBody": {"required": True, "content": body}},
        "responses": {200: {"content": content}} | errors,
    }


def _list_extensions(format: str) -> list[str]:
    """The preferred extension comes first."""
    extensions = (extension for extension, name in images.EXTENSION_FORMATS.items() if name == format)
    return list(dict.fromkeys([images.FORMAT_EXTENSIONS[format], *extensions]))
