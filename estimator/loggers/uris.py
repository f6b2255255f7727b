"""Keeps the passwords and tokens in a tracker's URI out of messages and saved files."""

import re
import urllib.parse

_URI = re.compile(r"(?P<scheme>://)(?:(?P<user>[^/?\s]*|[^/\s]*:\S*)@)?(?P<place>[^\s?]*)(?:\?(?P<query>[^\s'\"]*))?")


def without_secrets(text: str) -> str:
    """Takes the user, the password and the query out of each URI in `text`."""
    return _URI.sub(r"\g<scheme>\g<place>", text)


def masked(text: str, uri: str) -> str:
    """Hides the secrets of `uri` wherever `text` quotes them, in a URI or not."""
    text = without_secrets(text)
    if match := _URI.search(uri):
        secrets = [(match["user"] or "").split(":", 1)[-1], *re.findall(r"=([^&]+)", match["query"] or "")]
        for secret in filter(None, secrets):
            text = text.replace(secret, "***").replace(urllib.parse.unquote(secret), "***")
    return text
