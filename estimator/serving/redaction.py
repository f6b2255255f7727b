"""What a client may be told of an error that was not written for it."""


def without_paths(message: str) -> str:
    """A path may hold any character, so it cannot be cut out: a message with a separator is withheld whole."""
    return "The server's log has the details." if "/" in message or "\\" in message else message
