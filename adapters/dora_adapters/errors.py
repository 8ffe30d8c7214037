"""The errors that this package raises."""


class AdapterError(ValueError):
    """An adapter cannot be served exactly. The message names the cause and the remedy."""


class TooLargeError(AdapterError):
    """An adapter is past a stated limit."""
