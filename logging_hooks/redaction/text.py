"""Finds secrets in text by their place and their shape.

Time is linear in the text's length: a pattern that repeats without a bound either starts only where a word
does, or takes all that it has scanned.
"""

import re
from collections.abc import Iterable, Iterator

from logging_hooks.redaction import names
from logging_hooks.redaction.names import is_plain, is_revision, is_secret, may_be_secret

REDACTED = "<redacted>"

Span = tuple[int, int]

# In each, the first group is the secret. A URL that has been through `Path` has one slash after its scheme.
_BY_PLACE = (
    r"(?s)-----BEGIN [A-Z ]{0,32}PRIVATE KEY[A-Z ]{0,8}-----(.*?)(?:-----END|\Z)",
    # A URL's password, which may hold any character and is no port; and a token in the user's place.
    r"""\w://?(?!\[)[^\s/:]{0,256}:(?!\d{1,5}[/?#\s'",)])"""
    r"((?:(?!://|:/[^\s/:]{0,256}:)\S)+|[^\n/@:]{1,64})@",
    r"(?i)(?:https?|wss?)://?([^\s/:@?#]+)(?::(?:x|x-oauth-basic)?)?@",
    r"\w://?([^\s/:@?#]{20,})[:@](?=[^\s/]{0,256}@|(?<=@))",
    # user:password@host, with no scheme
    r"""(?<![^\s'"=,(])(?!mailto|\d)[\w.-]{1,64}:(?![/:])(\S{1,128})@(?!sha\d)(?:[A-Za-z]|\d{1,3}\.\d)""",
    r"""(?i)(?<![\w-])(?:proxy-|x-)?authorization[ \t]{0,8}[:=][ \t]{0,8}"""
    r"""(?:\w{1,16} )?([^\s'"][^\n'"]*)""",
    r"""(?i)(?<![\w-])(?:set-)?cookie[ \t]{0,8}:[ \t]{0,8}([^\s'"][^\n'"]*)""",
    r"\b(?:[Bb]earer|BEARER|Api-?Key)(?: {1,8}|%20)(?![A-Z]?[a-z]{1,16}\b[ .,])([\w~+/.=%-]{4,})",
    r"\bBasic(?: {1,8}|%20)(?![A-Z]?[a-z]{1,16}\b)([\w+/=%]{8,})",
    r"""(?<!\S)(?:-u|--user|--proxy-user)[ =]?['"]?[\w.@-]{1,64}:([^\s'"]+)""",
    r"""\b(?:sshpass|mysql|(?:docker|podman) login)\b[^\n]{0,80}? -p ?['"]?([^\s'"]+)""",
    r"""\b(?:wandb|-cli|hf auth) login(?: --[\w-]{1,32}){0,4} ['"]?(?![a-z]{1,16}\b)(\w[\w-]{5,})""",
    r"""\blogin\(['"]([^'"\n]+)""",
    r"(?i)<(?:password|secret|token|api_?key)>([^<]+)</",
    r"\blogin \S{1,64}\s{1,8}password (\S+)",  # .netrc
    # In prose, only a word of both letters and digits.
    r"""(?i)(?<![a-z])(?:key|token|password|secret)(?: is| was)? ['"`]?"""
    r"(?=[a-z-]{0,64}\d)(?=[\d-]{0,64}[a-z])([a-z\d][a-z\d-]{7,})(?![\w=]|\.\w)",
)
_ISSUED = (
    r"(?:hf|api_org|gh[pousr]|npm|gsk|r8|dckr_pat)_(?![a-z]{1,24}\b)[A-Za-z\d]{12}",
    r"(?:github_pat|wandb_v1|[sr]k_live|[sr]k_test)_\w{8}",
    r"(?:sk|gl[a-z]{2,4}|xox[a-z]|xapp|pypi|xai|nvapi|tskey)-(?=(?:\w{1,12}-){0,4}\w{12})(?=[a-z_-]{0,32}[A-Z\d])",
    r"(?:glpat|xox[a-z]|sk-proj|sk-ant)-[\w-]{8}",
    r"A[KS]IA[A-Z\d]{12}|AIza[\w-]{20}|ya29\.[\w-]{8}|dapi[\da-f]{32}|local-[\da-f]{40}",
    r"eyJ[\w-]{4,512}\.|\d{8,12}:AA[\w-]{30}",  # a JSON Web Token, a Telegram bot's
)
_PATTERNS = [
    *map(re.compile, _BY_PLACE),
    re.compile(rf"(?<![A-Za-z\d])((?:{'|'.join(_ISSUED)})[\w-]*(?:\.[\w-]+)*)"),
]

_URL = re.compile(r"""\w://?[^\s'"`]+|\?[\w.%-]{1,64}=[^\s'"`]*""")
_SECRET_PATH = re.compile(
    r"(?i)(?:/(?:hooks\.[\w.-]{1,64}|hc-ping\.com|ntfy\.sh)|/(?:web)?hooks?(?:b2)?|/token|/with/key"
    r"|/t(?=/\w\w-[\w-]{36}/)|/services(?=/T\w{1,16}/B))/([^?#]+)|/bot(\d{1,16}:[\w-]+)"
)
_QUERY_FIELD = re.compile(r"[?#&;](?:([^?#&;=]{1,64})=)?([^#&;]*)")
_SECRET_FIELD = re.compile(r"(?i)[kp]|key|sig|signature|code|state|session|sid|ticket")
_ORDINARY_FIELD = re.compile(
    r"(?i)revision|ref|sha\d*|md5|egg|subdirectory|format|split|config|(file)?name|sslmode"
)

_NAMED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]+)"""
    r"""(?:\\?['"]?\]?[ \t]{0,16}(?P<sign>=>|:=|==?|:)[ \t]{0,16}|['"], ?(?=b?['"])|(?P<space> {1,8}))"""
)
_VALUE = re.compile(
    r"""[bfr]?(?P<quote>\\?['"]|'{3}(?!')|"{3}(?!"))(?!['"])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n]))*)"""
    r"""|(?P<listed>[\[({][^\])}\n]*[\])}]?)"""
    r"""|(?P<bare>(?:(?![;&][\w ]{1,32}=)[^\s'"])+)"""
)
_PROSE = re.compile(r"[A-Z]?[a-z]{1,16},? [a-z\d$<]|[\d.,]{1,12}(?!\S)|-")
# What stands for a secret: $TOKEN, $(cat file), {token}, %s, None.
_STAND_IN = re.compile(
    r"\$[({?]|`|(?:\$[A-Z_][A-Z_\d]{0,64}|\{(?:[A-Za-z_]{0,64}|\d)\}|%s|\.\.\.|None|True|False|<redacted>)"
    r"[:,.;)\]}]{0,4}(?![^\s'\"@&])"
)

_HEX_KEY = re.compile(r"(?<![\w/@.])[\da-f]{40}(?![\w/])")
_LONG_WORD = re.compile(r"(?<![\w+/.-])[\w+-][\w+/-]{19,}={0,2}")


def hide(text: str, known: Iterable[str] = (), name: object = "") -> str:
    """Redact the `known` secrets in `text`, and any found in it. Doing that again changes nothing."""
    while True:
        words = [re.escape(word) for word in (*known, REDACTED) if word in text]
        copies = [match.span() for word in words for match in re.finditer(word, text)]
        parts: list[str] = []
        hidden_to = 0
        for start, end in sorted([*find_secrets(text, name), *copies]):
            if start > hidden_to or not parts:
                parts += [text[hidden_to:start], REDACTED]
            hidden_to = max(hidden_to, end)
        before, text = text, "".join(parts) + text[hidden_to:]
        if text == before:
            return text


def find_secrets(text: str, name: object = "") -> Iterator[Span]:
    """Yield the spans of the secrets in `text`. `name` is what the text is called, if anything."""
    placed = [match.span(1) for pattern in _PATTERNS for match in pattern.finditer(text)]
    for start, end in (*placed, *_in_urls(text), *_after_names(text), *_by_shape(text, str(name))):
        if start < end and not _STAND_IN.match(text, start):
            yield start, end


def _in_urls(text: str) -> Iterator[Span]:
    """Yield a webhook's path, and all query values that are not plain, since their names vary by service."""
    for url in _URL.finditer(text):
        start, end = url.start(), url.start() + len(url[0].rstrip(".,:;)]}"))
        if path := _SECRET_PATH.search(text, start, end):
            yield path.span(path.lastindex or 0)
        for part in re.finditer(r"(?<=/)[\w-]{20,}", url[0]):
            if _is_random(part[0]):
                yield start + part.start(), start + part.end()
        query = re.search(r"\?(?=\w)|#", url[0])
        for field in _QUERY_FIELD.finditer(text, start + query.start(), end) if query else ():
            name, value = field[1] or "", field[2]
            is_harmless = _ORDINARY_FIELD.fullmatch(name) or all(map(is_plain, value.split("-", 3)))
            if is_secret(name) or _SECRET_FIELD.fullmatch(name) or not is_harmless:
                yield field.span(2)


def _after_names(text: str) -> Iterator[Span]:
    """Yield the values of secret names, as in `token=x`, `"token": "x"`, `X-Api-Key: x` and `--token x`."""
    position = 0
    while named := _NAMED.search(text, position):
        name, position = named["name"], named.end()
        if not (is_secret(name) or may_be_secret(name)) or (named["space"] and not name.startswith("--")):
            continue
        in_phrase = text[max(0, named.start() - 16) : named.end("name")]  # "per token", "forward pass"
        may_be_prose = named["space"] or named["sign"] == ":"
        if may_be_prose and (_PROSE.match(text, position) or names.is_ordinary(in_phrase)):
            continue
        if value := _VALUE.match(text, position):
            kind, position = value.lastgroup or "", value.end()
            start, end = value.span(kind)
            if kind == "bare":
                end = start + len(value[kind].rstrip(",;:.)]}`"))
            if names.names_secret(name, text[start:end]) and (kind != "listed" or is_secret(name)):
                yield start, end


def _by_shape(text: str, name: str) -> Iterator[Span]:
    if is_revision(name):
        return
    for key in _HEX_KEY.finditer(text):
        if not is_revision(text[max(0, key.start() - 24) : key.start()]):
            yield key.span()
    for word in _LONG_WORD.finditer(text):
        if _is_random(word[0]):
            yield word.span()


def _is_random(word: str) -> bool:
    """Tell whether a word has a long run of digits and both cases that is not mostly syllables."""
    for run in re.findall(r"[A-Za-z\d+]{16,}", word):
        in_syllables = sum(map(len, re.findall(r"[A-Z]?[b-df-hj-np-tv-z]{0,2}[aeiou][a-z]{2,}", run)))
        if all(re.search(kind, run) for kind in ("[a-z]", "[A-Z]", r"\d")) and in_syllables < 0.4 * len(run):
            return True
    return False
