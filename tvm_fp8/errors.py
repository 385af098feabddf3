"""The exception that this package raises on purpose."""


class Error(Exception):
    """Bad input or a missing tool. The message names the cause and the cure."""
