"""What a name says about its value. Names are compared as upper-case words joined by `_`."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

_LONGEST_NAME = 200  # more is text, and only its end can name something
_SECRET = re.compile(
    r"SECRET|PASSWO?R?D|PASS_?(PHRASE|CODE)|CREDENTIAL|WEBHOOK|AUTHORI[SZ]ATION|HF_?TOKEN(_|$)"
    r"|(API|ACCESS|PRIVATE|WANDB)_?KEYS?(_|$)|_KEY$"
    r"|(API|ACCESS|AUTH|BEARER|REFRESH|HF|HUB|GITHUB)_?(TOKENS?|TOK|TKN)$|(DB|PG|SQL|USER)(PASS|PWD?)$"
    r"|(^|_)(TOKEN|O?AUTH|PASS|PWD?|PWORD|PSWD?|PSK|PAT|CREDS?|COOKIES?|JWT|BEARER|SAS)$"
)
# These words have ordinary uses too, so the value decides.
_DOUBTFUL = re.compile(
    r"(^|_)([A-Z]*(?<!MON)KEYS?|[A-Z]*TOKENS?|TOK|TKN|O?AUTH|PASS|PAT|LOGIN|SIG|SIGNATURE|HMAC|SALT|OTP"
    r"|[A-Z]*SESS(ION)?_?ID|([A-Z]+PASS|HFPAT|SESSION|SK|AK|PIN|DSN|HEADERS|ACCESS_CODE|^CODE)$)(_|$)"
)
_ORDINARY = re.compile(
    r"(^|_)((PER|BOS|EOS|EOD|EOT|PAD|UNK|SEP|CLS|MASK|STOP|SPECIAL)_TOKENS?"
    r"|(TEXT|JSON|DATA|INPUT|LABEL|METRIC|SORT|CONTENT|CACHE|PRIMARY)_KEYS?"
    r"|(FORWARD|BACKWARD|ONE|TWO|SINGLE|MULTI|FIRST|SECOND|PER|LOW|HIGH)_PASS)$"
)
_ABOUT_ONE = re.compile(  # TOKEN_FILE and KEY_DTYPE tell of a token or a key, and are none
    r"_(D?TYPES?|FILES?|PATHS?|DIR|NAMES?|ENV|VAR|SOCK|COLUMNS?|FIELDS?|PATTERN|MODE|METHOD|URL|INFERENCE)$"
    r"|(^|_)KEY_VALUE|KEYS_TO_|WEIGHTS_KEYS|TOKEN_IDS?$"
)
_NUMBERING = re.compile(r"_?(?<!\d)\d+(?=_|$)")
_QUALIFIERS = re.compile(r"(_([A-Z]|OLD|NEW|PROD|DEV|TEST|BACKUP|READ|WRITE|RO|RW|STR|STRING|HEADER|BASE))+$")
_PLAIN = re.compile(
    r"[\d.,_%+-]{0,12}[A-Za-z]?"  # 2022, 10B
    r"|[a-z][a-z\d]{0,6}|[a-z]{1,12}([_./][a-z\d]{1,10}){1,8}|[A-Z][a-z]{1,7}|VALUE"  # int8, input_ids
    r"|[.~]{0,2}/[\w.-]{1,64}/[\w./-]{0,256}|<[\w|/]{1,32}>|\[\w{1,16}\]"  # a path, <|endoftext|>, [PAD]
)
_REVISION = re.compile(
    r"(?i)revision|commit|sha|hash|digest|checksum|fingerprint|checkout|version|git|re[fv]\b"
)
_ACCOUNT = re.compile(r"(?i)login|account|user|proxy|smtp|ftp")
_PASSWORD = re.compile(r"(?=.{6,64}$)(?=.*[A-Za-z])(?=.*\d)(?=.*[!#$%&])[\w!#$%&@*^+-]+")
_USER = re.compile(r"admin|root|user(name)?|me|[\w.+-]{1,64}@[\w.-]{1,64}")


def _words(name: Any) -> str:
    if "/" in str(name):  # a path or a URL, as among a dict's keys
        return ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)[-_LONGEST_NAME:]).upper()


@functools.lru_cache(maxsize=1024)
def is_secret(name: Any) -> bool:
    """True for HF_TOKEN, api_key_2 and dbPass; false for TOKENIZER, MAX_TOKENS and EOS_TOKEN."""
    words = _words(name)
    stem = _QUALIFIERS.sub("", _NUMBERING.sub("", words))
    return any(_SECRET.search(each) and not _ORDINARY.search(each) for each in (words, stem))


@functools.lru_cache(maxsize=1024)
def may_be_secret(name: Any) -> bool:
    """True for KEY and TOKENS, whose text is a secret unless it `is_plain`."""
    words = _NUMBERING.sub("", _words(name))
    return bool(_DOUBTFUL.search(words)) and not (_ORDINARY.search(words) or _ABOUT_ONE.search(words))


def is_ordinary(name: Any) -> bool:
    return bool(_ORDINARY.search(_words(name)))


def is_plain(text: str) -> bool:
    """A number, a short word, a path or a special token: nothing that anyone would issue as a key."""
    return bool(_PLAIN.fullmatch(text))


def names_revision(text: str) -> bool:
    """A git revision looks just like a W&B key, so only its name tells them apart."""
    return bool(_REVISION.search(text))


def entry_names(entries: Mapping[Any, Any]) -> list[Any]:
    """What each value of a dict is known as: its key, but for the value of `dict(name=..., value=...)`."""
    label = entries.get("name") or entries.get("key")
    return [label if key == "value" and isinstance(label, str) else key for key in entries]


def item_names(items: Sequence[Any], name: Any) -> list[Any]:
    """What each item of a list called `name` is known as: its flag, the first of its pair, or that name."""
    names = [name] * len(items)
    for index, before in enumerate(items[:-1], 1):
        before = before.decode(errors="replace") if isinstance(before, bytes) else before
        if not isinstance(before, str) or not re.fullmatch(r"[\w.+@-]{1,128}", before):
            continue
        is_pair = len(items) == 2
        is_account = is_pair and (
            _ACCOUNT.search(str(name)) or _USER.fullmatch(before) or _PASSWORD.fullmatch(str(items[1]))
        )
        is_telling = is_secret(before) or may_be_secret(before) or names_revision(before)
        has_password = before in ("-u", "--user") and ":" in str(items[index])
        if is_telling and (is_pair or before.startswith("--") or before == "login"):
            names[index] = before
        elif has_password or (is_account and isinstance(items[index], str | bytes)):
            names[index] = "password"
    return names
