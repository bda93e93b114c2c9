"""Errors in OpenAI's form."""

# The openai client retries a 408 unless it is told not to, and the request would only run out of time again.
HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"x-should-retry": "false"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class Refusal(Exception):
    """An answer other than a completion."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def stopping() -> Refusal:
    return Refusal(503, "stopping", "The server is stopping. Send the request again.")


def too_late(seconds: float) -> Refusal:
    return Refusal(408, "timeout", f"There was no answer in {seconds:g} seconds. Ask for less.")
