"""What a name says about its value. Names are compared as upper-case words joined by `_`.

A name is secret (HF_TOKEN), doubtful (KEY, TOKENS: the value decides) or ordinary (EOS_TOKEN, BATCH_SIZE).
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

_LONGEST_NAME = 200  # more is text, and only its end can name something
_SECRET = re.compile(
    r"SECRET|PASS_?WO?R?[DT]|PASS_?(PHRASE|CODE)|CREDENTIAL|WEBHOOK|AUTHORI[SZ]ATION|HF_?TOKEN(_|$)"
    r"|(API|ACCESS|PRIVATE|WANDB)_?KEYS?(_|$)|_KEY$"
    r"|(API|ACCESS|AUTH|BEARER|REFRESH|HF|HUB|GITHUB)_?(TOKENS?|TOK|TKN)$|(DB|PG|SQL|USER)(PASS|PWD?)$"
    r"|(^|_)(TOKEN|O?AUTH|PASS|PWD?|PWORD|PSWD?|PSK|PAT|CREDS?|COOKIES?|JWT|BEARER|SAS)$"
)
# These words have ordinary uses too, so the value decides.
_DOUBTFUL = re.compile(
    r"(^|_)([A-Z]*(?<!MON)KEYS?|[A-Z]*TOKENS?|TOK|TKN|O?AUTH|PASS|PAT|LOGIN|SIG|SIGNATURE|HMAC|SALT|OTP"
    r"|[A-Z]*SESS(ION)?_?ID|([A-Z]+PASS|HFPAT|API|SESSION|SK|AK|PIN|DSN|HEADERS|ACCESS_CODE|^CODE)$)(_|$)"
)
_ORDINARY = re.compile(
    r"(^|_)((PER|BOS|EOS|EOD|EOT|PAD|UNK|SEP|CLS|MASK|STOP|SPECIAL|START|END|FIRST|LAST)_TOKENS?"
    r"|(TEXT|JSON|DATA|INPUT|LABEL|METRIC|SORT|CONTENT|CACHE|PRIMARY|TARGET|PROMPT|LOSS|MONITOR|P?RNG)_KEYS?"
    r"|(FORWARD|BACKWARD|FWD|BWD|ONE|TWO|SINGLE|DOUBLE|MULTI|FIRST|SECOND|PER|LOW|HIGH)_PASS)$"
)
_ABOUT_ONE = re.compile(  # TOKEN_FILE and KEY_DTYPE describe a token or a key, and do not hold one
    r"_(D?TYPES?|FILES?|PATHS?|DIR|NAMES?|ENV|VAR|SOCK|COLUMNS?|FIELDS?|PATTERN|MODE|METHOD|URL|INFERENCE)$"
    r"|_(FORMAT|SCAL(E|ING)|QUANT[A-Z]*|NORM|MIXER|POOLING|DROPOUT|WEIGHTING)$"
    r"|(^|_)KEY_VALUE|KEYS_TO_|WEIGHTS_KEYS|TOKEN_IDS?$"
)
_NUMBERING = re.compile(r"_?(?<!\d)\d+(?=_|$)")
_QUALIFIERS = re.compile(r"(_([A-Z]|OLD|NEW|PROD|DEV|TEST|BACKUP|READ|WRITE|RO|RW|STR|STRING|HEADER|BASE))+$")
# Safe under any name: an empty string, a special token such as <|endoftext|> or [PAD], or a number format.
_HARMLESS = re.compile(
    r"|<[|/]?[a-z_]{1,24}\|?>|\[[A-Z]{1,8}\]|(bf|fp|tf|int|nf|mxfp|mxint|nvfp|b?float)\d\d?(_[a-z\d]{1,8}){0,3}"
)
# Matches text that nobody would issue as a key.
is_plain = re.compile(
    r"[\d.,_%+-]{0,12}([A-Za-z]|e[+-]?\d\d?)?|L\d{1,5}"  # 2022, 10B, 3e9, a link's line number
    r"|[a-z][a-z\d]{0,6}|[A-Z][a-z]{1,7}|VALUE|<[\w|/]{1,32}>|\[\w{1,16}\]"  # gpt2, Body, <extra_0>
    r"|[a-z]{1,12}(([_./*]{1,3}[a-z\d]{1,10}){1,8}|(/[a-z\d_.*-]{1,24}){1,8})"  # blocks.*.attn, data/a.bin
    r"|[.~]{0,2}/[\w.-]{1,64}/[\w./*-]{0,256}|\w{2,5}://[a-z\d.-]{1,64}(/[a-z\d_.*-]{0,16}){0,8}"
).fullmatch
# A git revision looks just like a W&B key, so only its name tells them apart.
is_revision = re.compile(
    r"(?i)revision|commit|hash|digest|checksum|fingerprint|checkout|version|(sha(sum)?|git|re[fv])(?![a-z])"
).search
_ACCOUNT = re.compile(r"(?i)login|account|proxy|smtp|ftp|user(s|_?name|_?info)?$")
_PASSWORD = re.compile(r"(?=.{6,64}$)(?=.*[A-Za-z])(?=.*\d)(?=.*[!#$%&])[\w!#$%&@*^+-]+")
_USER = re.compile(r"admin|root|user(name)?|me|A[KS]IA\w{12,16}|[\w.+-]{1,64}@[\w.-]{1,64}")


def _words(name: Any) -> str:
    if "/" in str(name):  # a path or a URL, as among a dict's keys
        return ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)[-_LONGEST_NAME:]).upper()


@functools.lru_cache(maxsize=1024)
def is_secret(name: Any) -> bool:
    """Tell whether a name marks a secret: HF_TOKEN and dbPass do, TOKENIZER and EOS_TOKEN do not."""
    words = _words(name)
    stem = _QUALIFIERS.sub("", _NUMBERING.sub("", words))
    return any(_SECRET.search(each) and not _ORDINARY.search(each) for each in (words, stem))


@functools.lru_cache(maxsize=1024)
def may_be_secret(name: Any) -> bool:
    """Tell whether a name is doubtful, as KEY and TOKENS are. Its value is a secret unless it `is_plain`."""
    words = _NUMBERING.sub("", _words(name))
    return bool(_DOUBTFUL.search(words)) and not (_ORDINARY.search(words) or _ABOUT_ONE.search(words))


def is_ordinary(name: Any) -> bool:
    return bool(_ORDINARY.search(_words(name)))


def is_harmless(value: Any) -> bool:
    """Tell whether a value is safe under any name, as True, "<image>" and "nvfp4" are."""
    if isinstance(value, str):
        return bool(_HARMLESS.fullmatch(value))
    return isinstance(value, bool | float | None)


def names_secret(name: Any, text: str) -> bool:
    """Tell whether this name makes all of `text` a secret."""
    return (is_secret(name) or (may_be_secret(name) and not is_plain(text))) and not is_harmless(text)


def entry_names(keys: Sequence[Any], values: Iterable[Any]) -> list[Any]:
    """Return the name of each value of a dict: its key, or the `name` in `dict(name=..., value=...)`."""
    entries = dict(zip(keys, values, strict=True))
    label = entries.get("name") or entries.get("key")
    return [label if key == "value" and isinstance(label, str) else key for key in keys]


def item_names(items: Sequence[Any], name: Any) -> list[Any]:
    """Return the name of each item of a list: the flag before it, the first of its pair, or `name`."""
    names = [name] * len(items)
    for index, before in enumerate(items[:-1], 1):
        before = before.decode(errors="replace") if isinstance(before, bytes) else before
        if not isinstance(before, str) or not re.fullmatch(r"[\w.+@-]{1,128}", before):
            continue
        is_pair = len(items) == 2
        is_account = is_pair and (
            _ACCOUNT.search(str(name)) or _USER.fullmatch(before) or _PASSWORD.fullmatch(str(items[1]))
        )
        is_telling = is_secret(before) or may_be_secret(before) or is_revision(before)
        has_password = before in ("-u", "--user") and ":" in str(items[index])
        if is_telling and (is_pair or before.startswith("--") or before == "login"):
            names[index] = before
        elif has_password or (is_account and isinstance(items[index], str | bytes)):
            names[index] = "password"
    return names
