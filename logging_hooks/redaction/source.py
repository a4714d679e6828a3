"""Takes the secrets out of a Python file's literals, comments and docstrings. The rest stays as written."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from logging_hooks.redaction.names import entry_names, is_plain, is_secret, item_names, may_be_secret
from logging_hooks.redaction.text import REDACTED, hide
from logging_hooks.redaction.values import known_secrets

_SHORTEST_PIECE = 4  # of a secret that the file puts together
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]+)["'\]]{0,2}[ \t]{0,16}([=:])[ \t]*""")


def redact_source(source: str, config: Mapping[str, Any], fetch: Callable[[Any], str] | None = None) -> str:
    """A config file's text without its secrets. Raises SyntaxError if it is not Python.

    For a copy that still runs, `fetch` is given each secret literal's value, and returns code that gets it.
    """
    tree = ast.parse(source)
    finder = _Finder(config)
    finder.visit(tree, "")
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}

    def code_for(literal: ast.Constant) -> str:
        if fetch and literal not in docstrings:
            return fetch(literal.value)
        return json.dumps(finder.found[literal], ensure_ascii=False)

    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    for node in sorted(_outermost(tree, finder.found), key=lambda n: (n.lineno, n.col_offset), reverse=True):
        code = code_for(node) if isinstance(node, ast.Constant) else _rewritten(node, finder.found, code_for)
        first, last = node.lineno - 1, node.end_lineno - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + code.encode(errors="backslashreplace") + after]
    return _redact_comments(b"".join(lines).decode(), finder.known)


class _Finder:
    """Collects the literals that hold a secret, each with the text that may be shown in its place."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.known = known_secrets(config)
        self._even_short = known_secrets(config, _SHORTEST_PIECE)
        self.found: dict[ast.AST, str] = {}

    def visit(self, node: ast.AST, name: Any) -> None:
        """`name` is what the value of `node` goes by."""
        if isinstance(node, ast.Constant):
            self._judge(node, name)
            return
        for inner, child in _named_children(node, name):
            self.visit(child, inner)
        if isinstance(node, ast.JoinedStr | ast.BinOp):
            parts = list(_joined_parts(node))
            whole = "".join(_text(part) or REDACTED for part in parts)
            if hide(whole, (), name) != re.sub(f"(?:{REDACTED})+", REDACTED, whole):
                self.found.update({part: REDACTED for part in parts if _text(part)})

    def _judge(self, literal: ast.Constant, name: Any) -> None:
        if not (text := _text(literal)):
            if type(literal.value) is int and literal.value >= 1000 and is_secret(name):  # a PIN
                self.found[literal] = REDACTED
            return
        is_named = is_secret(name) or (may_be_secret(name) and not is_plain(text))
        if is_named or text in self._even_short:
            self.found[literal] = REDACTED
        elif (shown := hide(text, self.known, name)) != text:
            self.found[literal] = shown
        elif len(text) >= _SHORTEST_PIECE and not is_plain(text) and any(text in s for s in self.known):
            self.found[literal] = REDACTED


def _named_children(node: ast.AST, name: Any) -> Iterator[tuple[Any, ast.AST]]:
    """A secret's name holds for all of its expression, but not for the names of what that looks up."""
    given: dict[Any, Any] = {}
    lookups: list[Any] = []
    if isinstance(node, ast.Assign):
        names = [_name(part) for target in node.targets for part in ast.walk(target)]
        given = {node.value: max(names, key=_suspicion)}
    elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr):
        given = {node.value: _name(node.target)}
    elif isinstance(node, ast.arguments):
        positional = [*node.posonlyargs, *node.args][::-1]
        pairs: list[tuple[Any, ast.arg]] = [*zip(node.defaults[::-1], positional, strict=False)]
        pairs += zip(node.kw_defaults, node.kwonlyargs, strict=True)
        given = {default: argument.arg for default, argument in pairs}
    elif isinstance(node, ast.FunctionDef):
        given = {each: node.name for each in node.body if isinstance(each, ast.Return)}
    elif isinstance(node, ast.Dict):
        given, lookups = _entries([*map(_name, node.keys)], node.values), node.keys
    elif isinstance(node, ast.List | ast.Tuple):
        given = dict(zip(node.elts, item_names([*map(_text, node.elts)], name), strict=True))
    elif isinstance(node, ast.Subscript):
        lookups = [node.slice]
    elif isinstance(node, ast.Call):
        function = _name(node.func)
        if function == "login" or is_secret(function):  # also HTTPBasicAuth and set_token
            given = dict.fromkeys(node.args, "password")
        elif len(node.args) == 2:  # os.environ.setdefault("HF_TOKEN", "...")
            given = {node.args[1]: _text(node.args[0])}
        given |= _entries([each.arg for each in node.keywords], node.keywords)
        lookups = node.args[:1] if function in ("get", "getenv", "setdefault", "pop") else []
    looked_up = set(lookups)
    for child in ast.iter_child_nodes(node):
        yield "" if child in looked_up else max(given.get(child) or name, name, key=_suspicion), child


def _entries(keys: list[Any], nodes: list[Any]) -> dict[Any, Any]:
    texts = {
        key: _text(n.value if isinstance(n, ast.keyword) else n) for key, n in zip(keys, nodes, strict=True)
    }
    names = dict(zip(texts, entry_names(texts), strict=True))
    return {node: names[key] for key, node in zip(keys, nodes, strict=True)}


def _suspicion(name: Any) -> tuple[bool, bool]:
    return is_secret(name), may_be_secret(name)


def _name(node: Any) -> Any:
    return _text(node) or getattr(node, "id", None) or getattr(node, "attr", None) or ""


def _text(node: Any) -> str | None:
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def _joined_parts(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.JoinedStr):
        yield from node.values
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        yield from _joined_parts(node.left)
        yield from _joined_parts(node.right)
    else:
        yield node


def _outermost(node: ast.AST, found: Mapping[ast.AST, str]) -> Iterator[Any]:
    """An f-string is replaced whole: before Python 3.12, its parts have no positions of their own."""
    if node in found or (isinstance(node, ast.JoinedStr) and any(part in found for part in ast.walk(node))):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _outermost(child, found)


def _rewritten(f_string: ast.AST, found: Mapping[ast.AST, str], code_for: Callable[[Any], str]) -> str:
    class Rewrite(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            return ast.parse(code_for(node), mode="eval").body if node in found else node

        def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
            parts = [self.visit(part) for part in node.values]
            fits = ast.Constant | ast.FormattedValue
            return ast.JoinedStr(
                [p if isinstance(p, fits) else ast.FormattedValue(p, -1, None) for p in parts]
            )

    return ast.unparse(Rewrite().visit(f_string))


def _redact_comments(source: str, known: set[str]) -> str:
    """A key that was commented out is still a key."""
    lines = io.StringIO(source).readlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            comment, (row, start) = token.string[1:], token.start
            for named in _ASSIGNED.finditer(comment):
                is_prose = named[2] == ":" and is_plain(named[1])  # "first pass: warm up"
                if is_secret(named[1]) and not is_prose:
                    comment = comment[: named.end()] + REDACTED
                    break
            lines[row - 1] = (
                f"{lines[row - 1][:start]}#{hide(comment, known)}{lines[row - 1][token.end[1] :]}"
            )
    return "".join(lines)
