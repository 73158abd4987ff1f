"""The format of every error response: `{"error": message}`."""

from starlette.responses import JSONResponse

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class HttpError(Exception):
    """An error that is sent to the client with its message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def to_response(self) -> JSONResponse:
        return JSONResponse({"error": str(self)}, self.status, _HEADERS.get(self.status))
