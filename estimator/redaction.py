"""The one rule that tells a secret, by its name or by its form, so that it stays out of what we store and print."""

import re
from typing import Any

REDACTED = "<redacted>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME = re.compile(
    r"(password|passwd|passphrase|\bpwd|\b(db|smtp) pass|\bsecret|credential|authorization|\bauth|\bcookie|\btoken(?!s)"
    r"|(api|access|account|auth|encryption|license|private|secret|signing|subscription|openai|wandb) ?key( id| base)?"
    r"|\b(api|access|auth|client|hf)(token|secret)|\b(api|access|auth) tokens|\bwebhook( url)?)s?$"
)
_OF_A_VOCABULARY = re.compile(
    r"\b(pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|separator|cls|class|mask|blank|null|special|delimiter"
    r"|start|end|stop|first|last|next|prefix|suffix|pool|pooling|image|placeholder|target|per|by) token$"
)
_HOLDS_SECRETS = {"auth", "credentials", "secrets"}
_BY_COLUMN = "types"  # Its keys are the names of a table's columns.
_NO_SECRET = re.compile(r"None|True|False|''|\{\.\.\.\}|[-+\d.e, \[\]]*")
_PASSCODE = re.compile(r"\d[\d-]{3,}")
_NO_TOKEN = re.compile(r"<.*>|\[[A-Z]+\]|\d{,7}")  # An entry of a vocabulary, or its id.

_LONGEST_FORM = 8192  # A longer text is data, and no URL or connection string.
_IN_FORM = re.compile(
    r"(://[^/:\s]*:(?!\d+[/?]))\S+(?=@)|(https?://)[^/:@\s]+(?=@)|(\bBearer )[\w.~+/=-]{8,}"
    r"|\b(?:hf|gh[pousr])_(?=\w*[A-Z])[A-Za-z\d]{34,}|(?<![\w-])sk-(?=[\w-]*[A-Z])[\w-]{48,}"  # Tokens with a prefix.
)
_ASSIGNED = re.compile(r"([?&]|(?<![\w./-]))([\w.-]+)=('[^']*'|\{[^}]*\}|[^\s&;?]+)")
_NAMES_THE_NEXT = r"--[\w-]+|Authorization|X-[\w-]+"  # An option among a command's words, or a header in a pair.
_FOLLOWING = re.compile(rf"({_NAMES_THE_NEXT})(, | )((?:Basic |Token )?[^\s,\]-][^\s,\]]*)")
_IN_A_QUERY = re.compile(r"(sig|signature|\bkey|\bcode)$", re.IGNORECASE)
_IN_A_BLOCK = re.compile(r"""(?<![\w.-])([\w.-]+)["']?: +("[^"]*"|'[^']*'|\[[^\]]*\]|[^,{}\[\]]+)""")


def redact(path: str, text: str) -> str:
    """Returns the text of the setting at a dotted path, less any secret that it is or holds."""
    if _is_named_secret(path, text):
        return REDACTED
    if len(text) > _LONGEST_FORM:
        return text
    text = _IN_FORM.sub(rf"\1\2\3{REDACTED}", text)
    return _FOLLOWING.sub(_redact_following, _ASSIGNED.sub(_redact_assigned, text))


def has_secret(path: str, value: object) -> bool:
    return isinstance(value, str | bytes | int) and redact(path, str(value)) != str(value)


def redact_data(path: str, data: Any) -> Any:
    """Returns a copy of JSON data without its secrets."""
    if isinstance(data, dict):
        return {key: redact_data(f"{path}.{key}", each) for key, each in data.items()}
    if isinstance(data, list):
        names = [each if isinstance(each, str) and re.fullmatch(_NAMES_THE_NEXT, each) else None for each in data]
        pairs = zip([None, *names], names, data, strict=False)
        return [redact_data(before if before and not name else path, each) for before, name, each in pairs]
    return redact(path, str(data)) if has_secret(path, data) else data


def redact_override(assignment: str) -> str:
    """Takes a `dotted.key=value`, whose value may be a block in YAML."""
    path, equals, text = assignment.partition("=")
    is_block = text.lstrip().startswith("{")
    if any(has_secret(f"{path}.{key}", value) for key, value in _IN_A_BLOCK.findall(text)):
        return f"{path}={REDACTED}"
    return redact("", path) + equals + redact("" if is_block else path, text)


def _is_named_secret(path: str, text: str) -> bool:
    names = [" ".join(_WORD.findall(name)).lower() for name in path.split(".") if not name.isdecimal()]
    *parents, name = names or [""]
    is_inside = not _HOLDS_SECRETS.isdisjoint(parents[-1:]) and name != "type"
    if not (is_inside or _NAME.search(name)) or _OF_A_VOCABULARY.search(name) or _BY_COLUMN in parents:
        return False
    if name.endswith("token") and _NO_TOKEN.fullmatch(text):
        return False
    return bool(_PASSCODE.fullmatch(text)) or not _NO_SECRET.fullmatch(text)


def _redact_following(match: re.Match[str]) -> str:
    name, gap, value = match.groups()
    return f"{name}{gap}{REDACTED}" if _is_named_secret(name, value) else match[0]


def _redact_assigned(match: re.Match[str]) -> str:
    """Takes a `name=value` in a URL's query or in a database's connection string."""
    mark, name, value = match.groups()
    is_secret = _is_named_secret(name, value) or (mark and _IN_A_QUERY.search(name))
    return f"{mark}{name}={REDACTED}" if is_secret else match[0]
