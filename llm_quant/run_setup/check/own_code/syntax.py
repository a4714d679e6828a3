"""A function's source in a form that no comment, layout, secret or version of Python changes."""

import ast
import dis
import functools
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from llm_quant.config.source import config_source
from logging_hooks.redaction import redact_source

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Reference = tuple[Any, ...]  # a name, and the attributes and constant keys that follow it

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_SECRET = "__secret__"
# How a sweep's snapshot reads a secret that its original spelt out.
_FETCHED_SECRET = re.compile(
    r"(int\(|bytes\.fromhex\()?__import__\(.os.\)\.environ\[.LLM_QUANT_SECRET_\d+.\](?(1)\))"
)


def module_tree(function: FunctionType) -> ast.Module:
    """Return the file that defines `function`. It is empty for one that `exec` made."""
    source, file = config_source(function), function.__code__.co_filename
    return (source and source.trees.get(Path(file))) or _parse("".join(linecache.getlines(file)))


_parse = functools.lru_cache(maxsize=16)(ast.parse)


def definitions(function: FunctionType) -> list[Definition]:
    """Find the function in its file. Lambdas on one line that cannot be told apart are all returned."""
    code = function.__code__
    found = [
        node
        for node in ast.walk(module_tree(function))
        if isinstance(node, Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
    ]
    if len(found) <= 1:
        return found
    return [node for node in found if _outline(_compiled(node)) == _outline(code)] or found


def _compiled(node: Any) -> CodeType:
    code = compile(ast.Expression(node), "", "eval")
    return next(each for each in reversed(code.co_consts) if isinstance(each, CodeType))


def _outline(code: CodeType) -> tuple[Any, ...]:
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    return code.co_varnames, {*code.co_names, *code.co_freevars}, constants


def canonical(node: ast.AST) -> Any:
    """Return the syntax as nested lists, without docstrings, annotations and secrets."""
    text = _FETCHED_SECRET.sub(_SECRET, ast.unparse(node))
    return _as_lists(ast.parse(redact_source(text, {}, lambda _: _SECRET)))


def _as_lists(node: Any) -> Any:
    if isinstance(node, list):
        return [_as_lists(each) for each in node if not _does_nothing(each)]
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        return _as_lists(ast.Assign([node.target], node.value))
    fields = {name: _as_lists(value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    if isinstance(node, ast.JoinedStr):  # some versions of Python add empty texts
        fields["values"] = _as_lists([each for each in node.values if getattr(each, "value", None) != ""])
    # A newer Python's additional fields are empty.
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in ([], "None")}]


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def global_names(code: CodeType) -> set[str]:
    loads = (each for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return {each.argval for each in loads}.union(*inner)


def references(node: ast.AST) -> Iterator[Reference]:
    """Yield what the code reads. `a.b["c"]` and `a.b.get("c")` both give ("a", "b", "c")."""
    if reference := _reference(node):
        yield reference
        children: Any = node.args[1:] if isinstance(node, ast.Call) else ()
    else:
        children = ast.iter_child_nodes(node)
    for child in children:
        yield from references(child)


def _reference(node: ast.AST) -> Reference | None:
    match node:
        case ast.Name(name):
            return (name,)
        case (
            ast.Attribute(owner, key)
            | ast.Subscript(owner, ast.Constant(key))
            | ast.Call(ast.Attribute(owner, "get"), [ast.Constant(key), *_])
        ) if not isinstance(owner, ast.Call) and (start := _reference(owner)):
            return (*start, key)
    return None


def words(node: ast.AST) -> set[str]:
    """Return the names, attributes and texts in the code."""
    found = (getattr(each, field, None) for each in ast.walk(node) for field in ("id", "attr", "value"))
    return {each for each in found if isinstance(each, str)}
