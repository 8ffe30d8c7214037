"""The errors that callers see. Each message names the cause and what to do."""


class DoraserveError(Exception):
    """`status` and `code` are what the HTTP API reports; `param` is the field at fault."""

    status, code = 500, "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class StartupError(DoraserveError):
    code = "cannot_start"


class InvalidRequestError(DoraserveError):
    status, code = 400, "invalid_request"


class ContextLengthError(InvalidRequestError):
    code = "context_length_exceeded"


class InvalidAdapterError(InvalidRequestError):
    code = "invalid_adapter"


class NumericalError(InvalidRequestError):
    status, code = 422, "non_finite_output"


class UnauthorizedError(DoraserveError):
    status, code = 401, "unauthorized"


class ForbiddenSourceError(DoraserveError):
    status, code = 403, "source_outside_roots"


class UnknownAdapterError(DoraserveError):
    status, code = 404, "adapter_not_found"


class ConflictError(DoraserveError):
    status, code = 409, "conflict"


class OverLimitError(DoraserveError):
    status, code = 413, "too_large"


class QueueFullError(DoraserveError):
    status, code = 429, "queue_full"


class CancelledRequestError(DoraserveError):
    status, code = 499, "cancelled"


class UnavailableError(DoraserveError):
    status, code = 503, "unavailable"


class SourceError(DoraserveError):
    status, code = 502, "source_unreachable"


class StoreError(DoraserveError):
    status, code = 507, "store_failed"


class NoRoomError(DoraserveError):
    status, code = 507, "insufficient_memory"
