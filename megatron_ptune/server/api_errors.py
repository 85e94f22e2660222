"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel

from megatron_ptune.utils.errors import PtuneError, UserError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # it may quote the request


class ErrorDetail(BaseModel):
    """What went wrong with a request, and in which parameter."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """The body of every error."""

    error: ErrorDetail


class ApiError(Exception):
    """A failure of one request, with the HTTP status to answer it with."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.param, self.code = status, param, code

    def renamed(self, names: Mapping[str, str]) -> "ApiError":
        """Returns the error with its parameter under any other name that `names` has for it."""
        if self.param is None or self.param not in names:
            return self
        message = str(self).replace(self.param, names[self.param], 1)
        return ApiError(self.status, message, names[self.param], self.code)

    def as_json(self) -> str:
        """Returns the body in ASCII, since what it quotes may not be valid Unicode."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        detail = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": detail})

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        headers = headers or _HEADERS.get(self.status)
        return Response(self.as_json(), self.status, headers, "application/json")


def refusal(param: str, problem: str) -> ApiError:
    """Returns the error for a parameter whose value cannot be used."""
    return ApiError(400, f"{param}: {problem}", param)


def too_long(param: str, problem: str) -> ApiError:
    """Returns the error for a request that does not fit the model's context."""
    return ApiError(400, f"{param}: {problem}", param, "context_length_exceeded")


def from_ptune_error(error: PtuneError) -> ApiError:
    """Returns status 400 for a user's mistake, and 500 for any other failure."""
    return ApiError(400 if isinstance(error, UserError) else 500, str(error))


def _aptness(details: Mapping[str, Any]) -> tuple[bool, int, bool]:
    """Ranks a union's complaints, of which only one is about the type that was meant."""
    return details["type"] == "too_long", len(details["loc"]), not details["type"].endswith("_type")


def from_invalid_body(error: RequestValidationError) -> ApiError:
    """Returns the error for a body that does not fit its schema, with its main fault."""
    details: Mapping[str, Any] = max(error.errors(), key=_aptness)
    _, *path = details["loc"]
    if details["type"] == "json_invalid":
        return ApiError(400, f"The body is not valid JSON: {details['ctx']['error']}.")
    if not path and details["type"] == "value_error":
        return ApiError(400, str(details["ctx"]["error"]))
    if not path:
        return ApiError(400, "Send a JSON object, with Content-Type: application/json.")
    param = ".".join(
        str(x) for x in path if x not in ("str", "constrained-str") and "[" not in str(x)
    )
    if details["type"] == "extra_forbidden":
        return refusal(param, "is not supported. Leave it out.")
    return refusal(param, f"{details['msg'].removeprefix('Value error, ')}.")
