"""Splitting a request's body into the photo and the other form fields."""

import io
import math

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from unhaze.serve.errors import HttpError

IMAGE_FIELD = "image"
_MAX_PARTS = 32

FormFields = list[tuple[str, bytes]]


def parse_body(body: bytes, content_type: str | None) -> tuple[bytes, FormFields]:
    """Return the field `image` of a multipart form, and its other fields. Any other body is the photo."""
    media_type, parameters = parse_options_header(content_type)
    fields: FormFields = []
    if body and media_type.lower() == b"multipart/form-data" and (boundary := parameters.get(b"boundary")):
        fields = _parse_multipart(body, boundary)
        photos = [content for name, content in fields if name == IMAGE_FIELD]
        if len(photos) != 1:
            raise HttpError(400, f"the form must have one field named '{IMAGE_FIELD}', not {len(photos)}")
        body = photos[0]
    if not body:
        raise HttpError(400, f"no photo: send one as the body, or as the form field '{IMAGE_FIELD}'")
    return body, [field for field in fields if field[0] != IMAGE_FIELD]


def _parse_multipart(body: bytes, boundary: bytes) -> FormFields:
    """Starlette's own parser would spool a photo to disk, and decode a part with no file name as text."""
    fields: FormFields = []

    def store_part(part: Field | File) -> None:
        if len(fields) == _MAX_PARTS:
            raise HttpError(400, f"the form has more than {_MAX_PARTS} parts")
        name = (part.field_name or b"").decode(errors="replace")
        if isinstance(part, Field):
            fields.append((name, part.value or b""))
        else:
            assert isinstance(part.file_object, io.BytesIO)
            fields.append((name, part.file_object.getvalue()))

    try:
        config = {"MAX_MEMORY_FILE_SIZE": math.inf}
        parser = FormParser("multipart/form-data", store_part, store_part, boundary=boundary, config=config)
        parser.write(body)
        parser.finalize()
    except FormParserError as error:
        raise HttpError(400, f"the multipart form is malformed: {error}") from None
    return fields
