"""Takes the secrets out of a Python file's literals, comments and docstrings. The rest stays as written."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from logging_hooks.redaction import names
from logging_hooks.redaction.names import is_plain, is_secret
from logging_hooks.redaction.text import REDACTED, hide
from logging_hooks.redaction.values import known_secrets

_SHORTEST_PIECE = 4  # of a secret that the file puts together
_ASSIGNED = re.compile(r"""(?<![\w-])([\w-]+)["'\]]{0,2}[ \t]{0,16}([=:])[ \t]*""")


def redact_source(source: str, config: Mapping[str, Any], fetch: Callable[[Any], str] | None = None) -> str:
    """Return a config file's text without its secrets. Raise SyntaxError if it is not Python.

    For a copy that still runs, `fetch` is given each secret literal's value, and returns code that gets it.
    """
    tree = ast.parse(source)
    known = known_secrets(config)
    found = dict(_secret_literals(tree, "", known, known_secrets(config, _SHORTEST_PIECE)))
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}

    def code_for(literal: ast.Constant) -> str:
        if fetch and literal not in docstrings:
            return fetch(literal.value)
        return json.dumps(found[literal], ensure_ascii=False)

    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    for node in sorted(_outermost(tree, found), key=lambda n: (n.lineno, n.col_offset), reverse=True):
        code = code_for(node) if isinstance(node, ast.Constant) else _rewritten(node, found, code_for)
        first, last = node.lineno - 1, node.end_lineno - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        lines[first : last + 1] = [before + code.encode(errors="backslashreplace") + after]
    return _redact_comments(b"".join(lines).decode(), known)


def _secret_literals(node: ast.AST, name: Any, known: set[str], short: set[str]) -> Iterator[tuple[Any, str]]:
    """Yield each secret literal in `node`, whose value is called `name`, with the text to show instead."""
    for inner, child in _named_children(node, name):
        yield from _secret_literals(child, inner, known, short)
    if isinstance(node, ast.JoinedStr | ast.BinOp):
        parts = _joined_parts(node)
        whole = "".join(_text(part) or REDACTED for part in parts)
        if hide(whole, (), name) != re.sub(f"(?:{REDACTED})+", REDACTED, whole):
            yield from ((part, REDACTED) for part in parts if _text(part))
    elif isinstance(node, ast.Constant) and (text := _text(node)):
        shown = hide(text, known, name)
        is_piece = len(text) >= _SHORTEST_PIECE and not is_plain(text) and any(text in each for each in known)
        if names.names_secret(name, text) or text in short or (is_piece and shown == text):
            yield node, REDACTED
        elif shown != text:
            yield node, shown
    elif isinstance(node, ast.Constant) and is_secret(name) and type(node.value) is int and node.value > 999:
        yield node, REDACTED  # a PIN


def _named_children(node: ast.AST, name: Any) -> Iterator[tuple[Any, ast.AST]]:
    """Yield each child with its name. A secret's name covers its whole expression, except lookup keys."""
    given: dict[Any, Any] = {}
    lookups: list[Any] = []
    if isinstance(node, ast.Assign):
        given = {node.value: _most_secret(_name(part) for each in node.targets for part in ast.walk(each))}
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
        given = dict(zip(node.elts, names.item_names([*map(_text, node.elts)], name), strict=True))
    elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):  # os.getenv("HF_TOKEN") or "..."
        given = {node.values[-1]: _most_secret(map(_name, ast.walk(node.values[0])))}
    elif isinstance(node, ast.Subscript):
        lookups = [node.slice]
    elif isinstance(node, ast.Call):
        given = _call_arguments(node)
        lookups = node.args[:1] if _name(node.func) in ("get", "getenv", "setdefault", "pop") else []
    looked_up = set(lookups)
    for child in ast.iter_child_nodes(node):
        yield "" if child in looked_up else _most_secret([given.get(child) or name, name]), child


def _call_arguments(call: ast.Call) -> dict[Any, Any]:
    first = _text(call.args[0]) if call.args else None
    # As in os.getenv("HF_TOKEN", default="...") and parser.add_argument("--token", default="...").
    given = _entries([first if each.arg == "default" else each.arg for each in call.keywords], call.keywords)
    if _name(call.func) == "login" or is_secret(_name(call.func)):  # also HTTPBasicAuth and set_token
        return given | dict.fromkeys(call.args, "password")
    return given | {call.args[1]: first} if len(call.args) == 2 else given  # putenv("HF_TOKEN", "...")


def _entries(keys: list[Any], nodes: list[Any]) -> dict[Any, Any]:
    texts = (_text(node.value if isinstance(node, ast.keyword) else node) for node in nodes)
    return dict(zip(nodes, names.entry_names(keys, texts), strict=True))


def _most_secret(candidates: Iterable[Any]) -> Any:
    return max(candidates, key=lambda name: (is_secret(name), names.may_be_secret(name)))


def _name(node: Any) -> Any:
    return _text(node) or getattr(node, "id", None) or getattr(node, "attr", None) or ""


def _text(node: Any) -> str | None:
    value = node.value if isinstance(node, ast.Constant) else None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def _joined_parts(node: ast.AST) -> list[Any]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _joined_parts(node.left) + _joined_parts(node.right)
    return node.values if isinstance(node, ast.JoinedStr) else [node]


def _outermost(node: ast.AST, found: Mapping[ast.AST, str]) -> Iterator[Any]:
    """Yield the nodes to replace. An f-string goes whole: before Python 3.12, its parts have no positions."""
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
            node.values = [p if isinstance(p, fits) else ast.FormattedValue(p, -1, None) for p in parts]
            return node

    return ast.unparse(Rewrite().visit(f_string))


def _redact_comments(source: str, known: set[str]) -> str:
    """Redact the comments too, since a key that was commented out is still a key."""
    lines = io.StringIO(source).readlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            comment, (row, start) = token.string[1:], token.start
            for named in _ASSIGNED.finditer(comment):
                is_prose = named[2] == ":" and is_plain(named[1])  # "first pass: warm up"
                if is_secret(named[1]) and not is_prose:
                    comment = comment[: named.end()] + REDACTED
                    break
            line = lines[row - 1]
            lines[row - 1] = f"{line[:start]}#{hide(comment, known)}{line[token.end[1] :]}"
    return "".join(lines)
