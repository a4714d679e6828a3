"""Find the variables that a file sets from the clock, the rank, the device, the seed or chance.

Their values say nothing about the experiment, so the statements that change them stand for them.
"""

import ast
import copy
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import logging_hooks
from llm_quant.config.overrides import Override
from llm_quant.config.source import Source, config_source
from llm_quant.config.statements import changed_by
from llm_quant.run_setup.check.own_code import syntax

# What differs between the starts, ranks and seeds of one experiment.
_CIRCUMSTANCE = re.compile(
    r"SEED|LOG_PATH|(LOCAL_)?RANK|SLURM_\w+|(time|perf_counter|monotonic|process_time)(_ns)?|now|utcnow|today"
    r"|strftime|getpid|gethostname|getcwd|cwd|uuid\d|mk[ds]temp|get_rank|is_available|rand(n|int|perm|om)?"
)
_READING = re.compile(r"(\w+_)?load(_\w+|txt)?|read(_\w+|lines?)?|from_?file|genfromtxt")

Statement = tuple[ast.stmt, ast.Module]  # and its file


@dataclass(frozen=True)
class Variables:
    """The top-level variables of one module, or of a config and the files that it builds on."""

    files: dict[ast.Module, dict[str, Any]]  # each with its globals
    overrides: Sequence[Override] = ()

    @classmethod
    def of(cls, source: Source) -> "Variables":
        return cls({tree: source.files[path] for path, tree in source.trees.items()}, source.overrides)

    @classmethod
    def seen_by(cls, function: FunctionType) -> "Variables":
        source = config_source(function)
        return cls.of(source) if source else cls({syntax.module_tree(function): function.__globals__})

    @property
    def varying(self) -> dict[str, list[Statement]]:
        """The variables that differ between starts or seeds, each with the statements that change it."""
        return _varying(tuple(self.files))

    @property
    def varying_attributes(self) -> set[str]:
        """The attributes that a constructor sets to varying values, from no argument and no file."""
        return _varying_attributes(tuple(self.files))


def reads_file(node: ast.AST) -> bool:
    return any(map(_READING.fullmatch, _inputs(node)))


@functools.lru_cache(maxsize=16)
def _varying(trees: tuple[ast.Module, ...]) -> dict[str, list[Statement]]:
    changes: dict[str, list[Statement]] = {}
    for tree in trees:
        for statement in _without_our_hooks(tree).body:
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                continue
            for name in {*changed_by(statement)}:
                changes.setdefault(name, []).append((statement, tree))
    names = (each for tree in trees for each in ast.walk(tree) if isinstance(each, ast.Name))
    assigned = {each.id for each in names if isinstance(each.ctx, ast.Store)}  # which no module is
    used = {
        name: {word for statement, _ in changes[name] for word in _inputs(statement)}
        for name in changes.keys() & assigned
    }
    found: set[str] = set()
    while more := {name for name in used.keys() - found if _varies(used[name], found)}:
        found |= more
    return {name: changes[name] for name in found}


@functools.lru_cache(maxsize=16)
def _varying_attributes(trees: tuple[ast.Module, ...]) -> set[str]:
    varying = set(_varying(trees))
    assigned = (each for tree in trees for each in _attributes_without_arguments(tree))
    return {name for name, value in assigned if _varies({*_inputs(value)}, varying) and not reads_file(value)}


def _attributes_without_arguments(tree: ast.Module) -> Iterator[tuple[str, ast.expr]]:
    for method in ast.walk(tree):
        if not isinstance(method, ast.FunctionDef) or method.name != "__init__":
            continue
        arguments = {each.arg for each in ast.walk(method.args) if isinstance(each, ast.arg)} - {"self"}
        for node in ast.walk(method):
            match node:
                case ast.Assign([ast.Attribute(attr=name)], value) | ast.AnnAssign(
                    ast.Attribute(attr=name), value=ast.expr() as value
                ) if not syntax.words(value) & arguments:
                    yield name, value


def _varies(inputs: set[str], varying: set[str]) -> bool:
    return bool(inputs & varying) or any(map(_CIRCUMSTANCE.fullmatch, inputs))


def _inputs(node: ast.AST) -> Iterator[str]:
    """Yield the names that values come from. Where a tensor lies has no part in its value."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(attr=name):
            yield name
        case ast.Constant(str(text)) if text.isupper():  # as an environment variable is
            yield text
        case ast.Call(ast.Attribute(tensor, "to" | "cuda")):
            children = [tensor]
        case ast.Call(ast.Attribute(ast.Name("torch"))):
            placing = ("device", "map_location")
            children = [each for each in children if getattr(each, "arg", "") not in placing]
    for child in children:
        yield from _inputs(child)


def _without_our_hooks(tree: ast.Module) -> ast.Module:
    """Remove our hooks from a file's syntax. They only log, so their arguments change no result."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.List):
            node.elts = [each for each in node.elts if not _is_our_hook(each)]
        elif isinstance(node, ast.Call):
            node.args = [each for each in node.args if not _is_our_hook(each)]
    return tree


def _is_our_hook(node: ast.expr) -> bool:
    if not isinstance(node, ast.Call):
        return False
    kind = next((each.value for each in node.keywords if each.arg == "type"), node.func)
    return any(word.endswith("Hook") and word in logging_hooks.__all__ for word in syntax.words(kind))
