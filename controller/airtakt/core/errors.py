"""Errors that callers can handle. Each message names the cause and the remedy."""


class InputError(ValueError):
    """Invalid input. The operation that raised it has changed no state."""


class LimitError(InputError):
    """Input that exceeds a documented limit."""
