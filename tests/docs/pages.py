"""The manual's pages, and the links, code and commands in them."""

import functools
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]

# With no PATH, bash does all its own work (quotes, braces, loops, pipes), and hands each program to this
# function instead of starting it. As a restricted shell, it cannot start one by its path either.
_RECORDER = r"""
command_not_found_handle() {
    local name variables=
    for name in $(compgen -e); do variables+="$name=${!name}"$'\x1f'; done
    IFS= read -rd '' name
    printf '%s\x1e' "$variables"$'\x1d'"$name"$'\x1d'"$(printf '%s\x1f' "$@")" >&3
}
exec 3>&1 > /dev/null
export -n PWD OLDPWD SHLVL
PATH=/dev/null
enable -n kill
set -r
"""


@dataclass(frozen=True)
class Command:
    words: list[str]
    variables: dict[str, str]
    stdin: str

    @property
    def cli_arguments(self):
        """What `llm-quant` gets, under whichever launcher; None if the command is another program's."""
        for index, word in enumerate(self.words):
            is_module = word == "llm_quant" and self.words[index - 1] == "-m"
            is_command = word == "llm-quant" and (index == 0 or self.words[0] in ("srun", "nsys"))
            if is_module or is_command:
                return self.words[index + 1 :]
        return None

    @property
    def all_cli_arguments(self):
        """`llm-quant run ... -m llm_quant train ...` holds two commands."""
        if (arguments := self.cli_arguments) is None:
            return []
        return [arguments, *Command(["", *arguments], {}, "").all_cli_arguments]


@functools.cache
def _tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, *languages):
    return [each.content for each in _tokens(page) if each.type == "fence" and each.info in languages]


def inline_code(page):
    return [token.content for token in _tokens(page) if token.type == "code_inline"]


def links(page):
    return [
        each.attrGet("href") or each.attrGet("src")
        for each in _tokens(page)
        if each.tag in ("a", "img") and each.nesting >= 0
    ]


def anchors(page):
    """As GitHub makes them of the headings."""
    tokens = _tokens(page)
    headings = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    titles = ["".join(child.content for child in heading.children) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def named_files(page):
    """The Python blocks whose first line is a comment with a file's name."""
    blocks = fences(page, "python")
    return {match[1]: block for block in blocks if (match := re.match(r"# (\w+\.py)\n", block))}


@functools.cache
def commands(page):
    """Those of the page's shell blocks, as bash would start them."""
    found = []
    for token in _tokens(page):
        if token.type == "fence" and token.info in ("sh", "bash"):
            found += expand(token.content)
        elif token.type == "fence" and token.info == "console":
            found += expand("\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", token.content, re.MULTILINE)))
    return found


def expand(script):
    script = re.sub(r"\S*/bin/(llm-quant|python)\b", r"\1", script)
    with tempfile.TemporaryDirectory() as empty:
        result = subprocess.run(
            [shutil.which("bash"), "--norc", "-c", _RECORDER + script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            cwd=empty,
            env={},
        )
    assert "syntax error" not in result.stderr and "unexpected EOF" not in result.stderr, result.stderr
    found = []
    for record in result.stdout.split("\x1e")[:-1]:
        variables, stdin, words = record.split("\x1d")
        pairs = [each.split("=", 1) for each in variables.split("\x1f")[:-1]]
        found.append(Command(words.split("\x1f")[:-1], dict(pairs), stdin))
    return found
