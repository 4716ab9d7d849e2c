"""Makes text fit to be stored, sent or logged: without credentials, and of bounded length.

All text that comes from the user's program goes through `storable`, before it is written anywhere.
"""

import functools
import os
import re
import shlex
from collections.abc import Iterable
from urllib.parse import quote, unquote

MAX_TEXT = 4096
HIDDEN = "***"

_LONGEST_SECRET = 4096
_LONGEST_CACHED = 256
_SHORTEST_SECRET, _SHORTEST_RANDOM_KEY = 6, 16
_MOST_SECRETS = 200

_SECRET_WORDS = (
    r"token|secret|passw(?:or)?d|passphrase|credentials?|signature|cookie|authorization"
    r"|(?:api|access|secret|private|account|license|team)[-_]?key"
)
_SECRET_VARIABLE = re.compile(
    rf"(?:{_SECRET_WORDS}|(?:^|_)(?:pass|pw|pat|auth|dsn|webhook|notify_url|headers)|_pwd)(?:_|$)",
    re.I,
)
_KEY_VARIABLE = re.compile(r"(?:^|_)keys?(?:_|$)", re.I)
"""KEY can also mean the key of a dictionary, so only a long value counts as a secret."""
_NOT_A_SECRET_VARIABLE = re.compile(r"_(?:path|file|dir|sock|len|length|limit|count)$", re.I)

_RANDOM_WORD = re.compile(r"(?<![\w/.-])(?=[A-Za-z]{0,99}\d)[A-Za-z0-9]{32,999}(?![\w/.-])")

# Every repetition that can fail is bounded, so that the time grows only with the text's length.
_RULES = [
    # The source line under a traceback's `File` line. Messages hold tracebacks too, as torch's
    # about a loader's worker do.
    (r'(?m)^(([ |]{0,80})File "[^"\n]{0,999}", line \d+.*)(?:\n\2 (?! *File ").*)+', r"\1"),
    # A URL's user and password. A password may hold a slash, but a port is no password.
    (r"(?<=://)(?:[^\s/'\"]{0,999}|[^\s/:'\"]{0,999}:(?!\d{1,5}/)[^\s@'\"]{0,999})@", ""),
    # A URL's query. HTTP libraries also show one after a bare path.
    (r"(://[^\s?'\"]{0,999})\?[^\s'\"\\]*", r"\1"),
    (r"\?[\w.-]{1,99}=[^\s'\"\\]*", ""),
    (r"(?i)\b(bearer|authorization['\"]?[:=] ?['\"]?\w{1,20}) [\w.~+/=-]{6,}", rf"\1 {HIDDEN}"),
    # password=..., "api_key": "...", X-Api-Key: ..., and --token ... also in a list of arguments.
    (
        rf"(?i)((?:{_SECRET_WORDS})(?:=b?['\"]?|['\"]: ?b?['\"])"
        rf"|(?:-key|-token|cookie|password): |--[\w-]{{0,40}}(?:{_SECRET_WORDS})(?: |', '))"
        r"(?!(?:bearer|basic) )[^\s'\",;&)\\]{6,}",
        rf"\1{HIDDEN}",
    ),
    # The keys of common services, and JSON web tokens.
    (
        r"\b(?:hf_[A-Za-z0-9]{30,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|wandb_v1_)"
        r"[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|eyJ[\w-]{10,999}\.eyJ[\w.-]{10,})",
        HIDDEN,
    ),
]
_COMPILED_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _RULES]

_secrets: tuple[str, ...] = ()
"""The values of secret variables, longest first. A script may since have removed the variable."""


def storable(text: str, limit: int = MAX_TEXT) -> str:
    """Return `text` without credentials and source lines, and visibly cut if over the limit."""
    return _cached(text, limit) if len(text) <= _LONGEST_CACHED else _storable(text, limit)


def command_line(words: Iterable[object]) -> str:
    """Return arguments as one text, without the values of those with a secret's name."""
    shown, least = [], None
    for word in map(str, words):
        name, equals, value = word.partition("=")
        if least and not word.startswith("--"):
            name, equals, value = "", "", word
        else:
            is_name = re.fullmatch(r"[\w.+@-]{1,200}", name)
            least = _least_length(re.sub(r"\W", "_", name)) if is_name else None
        # Unlike in other text, even a short value is known to be the secret here.
        if value and least and (least == _SHORTEST_SECRET or len(value) >= least):
            shown.append(storable(name) + equals + HIDDEN)
        else:
            word = _RANDOM_WORD.sub(HIDDEN, storable(word))
            shown.append(shlex.quote(word) if " " in word else word)
        least = None if value else least
    return storable(" ".join(shown))


def remember_secrets() -> tuple[str, ...]:
    """Return the values of all variables with a secret's name that this process was seen with."""
    return _remember(
        {each for name in os.environ if (least := _least_length(name)) for each in _of(name, least)}
    )


def keep_secret(url: str) -> None:
    """Take an address for a secret from now on, and also its path, which errors show alone."""
    path = "/" + "".join(url.split("/", 3)[3:])
    _remember({url, path} if len(path) >= _SHORTEST_RANDOM_KEY else {url})
    _cached.cache_clear()


def _remember(found: set[str]) -> tuple[str, ...]:
    global _secrets
    if not found.issubset(_secrets):
        kept = [*found, *(each for each in _secrets if each not in found)][:_MOST_SECRETS]
        _secrets = tuple(sorted(kept, key=len, reverse=True))
    return _secrets


def _storable(text: str, limit: int) -> str:
    half = limit // 2 - 20
    if (unread := len(text) - 2 * (reach := 4 * limit + _LONGEST_SECRET)) > 0:
        # Only the ends are kept, so only they are read. A secret may be cut where reading stops.
        head = _scrubbed(text[:reach])
        tail = _scrubbed(text[-reach:])
        kept = head[:-_LONGEST_SECRET][:half], tail[_LONGEST_SECRET:][-half:]
        length = len(head) + unread + len(tail)
    elif (length := len(text := _scrubbed(text))) > limit:
        kept = text[:half], text[-half:]
    else:
        return text
    return f"{kept[0]}[{length - sum(map(len, kept)):,} characters cut]{kept[1]}"


_cached = functools.lru_cache(1024)(_storable)


def _scrubbed(text: str) -> str:
    if not text.isascii():
        # File names can hold lone surrogates, which protobuf refuses.
        text = text.encode(errors="backslashreplace").decode()
    for secret in (each for each in remember_secrets() if each in text):
        # A short password may be an ordinary word, which must not be cut out of longer names.
        alone = len(secret) < _SHORTEST_RANDOM_KEY
        text = re.sub(
            (r"(?<!\w){}(?!\w)" if alone else "{}").format(re.escape(secret)), HIDDEN, text
        )
    for pattern, replacement in _COMPILED_RULES:
        text = pattern.sub(replacement, text)
    return text


@functools.lru_cache(4096)
def _least_length(variable: str) -> int | None:
    """Return from which length on the value of that variable is a secret; None if never."""
    if _NOT_A_SECRET_VARIABLE.search(variable):
        return None
    if _SECRET_VARIABLE.search(variable):
        return _SHORTEST_SECRET
    return _SHORTEST_RANDOM_KEY if _KEY_VARIABLE.search(variable) else None


def _of(variable: str, least: int) -> set[str]:
    """Return a variable's secrets, also as they would look in a URL or in Python's `repr`."""
    values = [os.environ.get(variable, "")]
    if variable.upper().endswith("HEADERS"):
        values = [unquote(entry.partition("=")[2]) for entry in values[0].split(",")]
        values = [each.strip().rpartition(" ")[2] for each in values]
    values = [each.strip() for each in values if len(each.strip()) >= least]
    return {
        form
        for each in values
        for form in (each, quote(each, "", errors="replace"), repr(each)[1:-1])
    }
