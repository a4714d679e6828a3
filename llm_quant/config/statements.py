"""Which names the statements of a config change and read, as far as their syntax shows."""

import ast
from collections.abc import Iterable, Iterator

_DEFINITION = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def changed_by(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement assigns, defines or may change in place, as `a.append(b)` does."""
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from _root(node)
        case ast.Expr(ast.Call(function, arguments)) if ast.unparse(function) != "print":
            for each in (getattr(function, "value", None), *arguments):
                yield from _root(each)
        case ast.For(target, items, body):  # whose body may change the items
            yield from _root(items)
            for part in (target, *body, *node.orelse):
                yield from changed_by(part)
        case _ if isinstance(node, _DEFINITION):
            yield node.name
        case _ if not isinstance(node, ast.comprehension):
            for child in ast.iter_child_nodes(node):
                yield from changed_by(child)


def _root(node: ast.AST | None) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


def behind(names: set[str], trees: Iterable[ast.Module]) -> set[str]:
    """Return these names and all that they follow from, also through what functions read when they run."""
    statements = [({*changed_by(each)}, _read_by(each)) for tree in trees for each in tree.body]
    while more := {name for changed, read in statements if changed & names for name in read} - names:
        names = names | more
    return names


def _read_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(ast.Attribute(attr="config"), name):  # gpc.config
            return {name}
    return set().union(*map(_read_by, ast.iter_child_nodes(node)))
