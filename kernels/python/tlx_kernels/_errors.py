"""The wording of refusals."""


def about(function: str, name: str, reason: str) -> str:
    """The message that refuses an argument, worded as the native half words its own."""
    return f"argument `{name}` of `{function}`: {reason}"
