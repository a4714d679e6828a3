"""A digest of the user's own code, with the helpers that it calls and the values that it reads.

A library's functions and classes count by their names, so that an upgrade is no edit. Secrets are left out:
a hash of a weak one could be guessed, and a new key makes no new experiment.
"""

import argparse
import ast
import contextlib
import enum
import hashlib
import inspect
import json
import logging
import numbers
import os
import re
from collections import deque
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from colossalai.legacy.core import global_context as gpc

from llm_quant.config import RunConfig
from llm_quant.run_setup.check.own_code import syntax
from llm_quant.run_setup.check.own_code.objects import (
    is_from_library,
    is_own_function,
    is_own_module,
    members_of,
    state_of,
)
from llm_quant.run_setup.check.own_code.variables import Variables, reads_file
from logging_hooks.redaction import REDACTED, is_secret
from logging_hooks.redaction.names import names_secret
from logging_hooks.redaction.text import hide
from logging_hooks.redaction.values import known_secrets

logger = logging.getLogger(__name__)

_NAMESPACES = (ModuleType, SimpleNamespace, argparse.Namespace)
_PRINTABLE = (torch.dtype, range, slice, re.Pattern)
_OF_ONE_RUN = re.compile(r"_?(seed|SEED|LOG_PATH|__file__)")  # a variant's runs differ in these


def code_digest(value: Any, config: RunConfig, variable: str = "") -> str:
    """Hash a value with the user's code in it. `variable` holds the value in the config's file."""
    describer, variables = _Describer(config), Variables.of(config.source) if config.source else Variables({})
    if variable in variables.varying and not _is_definition(config.values.get(variable)):
        described = describer.varying(variable, value, variables)
    else:
        described = describer.describe(value)
    return _hash_json(described)


def _is_definition(value: Any) -> bool:
    """Return whether the value is code alone, which holds no argument of a call."""
    is_plain_function = isinstance(value, FunctionType) and not value.__closure__
    return is_plain_function or isinstance(value, type | ModuleType)


def _hash(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _hash_json(described: Any) -> str:
    return _hash(json.dumps(described, sort_keys=True).encode())


class _Describer:
    """Turns any value into JSON that is the same in every process."""

    def __init__(self, config: RunConfig) -> None:
        self._config, self._secrets = config, known_secrets(config.values)
        self._home = config.path.resolve().parent  # the folder of the code that was last described
        self._seen: dict[int, tuple[Any, Any]] = {}  # by id: the object, which keeps its id, and its hash

    def describe(self, value: Any, name: str = "") -> Any:
        """Describe a value as JSON. `name` is what it goes by, which may show it to be a secret."""
        if _OF_ONE_RUN.fullmatch(name):
            return name
        if isinstance(value, enum.Enum):
            return [value.name, self.describe(value.value)]
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, (numbers.Number, *_PRINTABLE)):
            may_be_pin = type(value) is int and value > 999 and "token" not in name.lower()
            return REDACTED if may_be_pin and is_secret(name) else repr(value)
        if isinstance(value, str | bytes | os.PathLike):
            return self._text(os.fsdecode(value), name)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"
            try:
                text = json.dumps(self._compound(value, name), sort_keys=True)
            except Exception as error:  # looking at an object may run any code
                text = type(value).__name__
                logger.warning(
                    f"Warning: {name or text} cannot be inspected ({type(error).__name__}), so a change to "
                    "it would not make another run."
                )
            self._seen[id(value)] = value, _hash(text.encode())
        return self._seen[id(value)][1]

    def _text(self, text: str, name: str) -> Any:
        if names_secret(name, text):
            return REDACTED
        # A path that was built from __file__ moves with it.
        if len(text) > 1 and (Path(text).is_relative_to(self._home) or self._home.is_relative_to(text)):
            text = os.path.relpath(text, self._home)
        return ["text", hide(text, self._secrets, name)]

    def _compound(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if isinstance(value, Mapping) and value is not os.environ:
            return self._items(value.items(), name)
        if isinstance(value, list | tuple | deque):
            return [self.describe(each, name) for each in value]
        if isinstance(value, set | frozenset):
            return sorted((self.describe(each, name) for each in sorted(value, key=str)), key=json.dumps)
        if isinstance(value, ModuleType) and not is_own_module(value.__name__):
            return value.__name__
        if isinstance(value, _NAMESPACES):
            return self._items((key, each) for key, each in vars(value).items() if not key.startswith("__"))
        if is_from_library(value):  # by package, since a library's inner modules get renamed
            return [str(value.__module__).partition(".")[0].lstrip("_"), value.__name__]
        if isinstance(value, type):
            return [self.describe(value.__bases__), self._items(members_of(value).items())]
        if is_own_function(value):
            return self._function(value)
        if isinstance(value, MethodType) or inspect.isbuiltin(value):
            return [self.describe(getattr(value, "__func__", value.__name__)), self.describe(value.__self__)]
        if isinstance(value, torch.jit.ScriptFunction):
            return value.code
        return [self.describe(type(value)), self._items(state_of(value).items())]

    def _items(self, items: Iterable[tuple[Any, Any]], name: str = "") -> list[Any]:
        pairs = sorted(items, key=lambda item: str(item[0]))
        return [
            [self.describe(key), self.describe(each, name if is_secret(name) else str(key))]
            for key, each in pairs
        ]

    def _array(self, value: torch.Tensor | np.ndarray) -> Any:
        if isinstance(value, np.ndarray):
            content = self.describe(value.tolist()) if value.dtype.hasobject else _hash(value.tobytes())
            return [value.shape, content]
        dense = torch.empty(0) if value.is_meta else value.detach().to_dense().cpu()
        return [value.shape, str(value.dtype), _hash(dense.flatten().contiguous().view(torch.uint8).numpy())]

    def _function(self, function: FunctionType) -> Any:
        code, nodes = function.__code__, syntax.definitions(function)
        self._note_home(function.__globals__)
        positional = code.co_varnames[: code.co_argcount]
        defaults = zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)
        used = syntax.global_names(code)
        names = {key: value for key, value in function.__globals__.items() if key in used}
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                names[key] = cell.cell_contents
        if nodes:
            variables, file = Variables.seen_by(function), function.__globals__
            body = [
                self._code(node, names | _imported(node, function), file, variables, code.co_freevars)
                for node in nodes
            ]
        else:  # `exec` made it, so there is only the bytecode of this version of Python
            constants = self.describe(code.co_consts)
            body = [code.co_code.hex(), code.co_names, constants, self._items(names.items())]
        return [body, self._items([*defaults, *(function.__kwdefaults__ or {}).items()])]

    def _code(
        self,
        node: ast.AST,
        names: dict[str, Any],
        file: dict[str, Any],
        variables: Variables,
        enclosed: Container[str] = (),
    ) -> Any:
        """Describe a part of the file with the globals `file`, and what that reads of `names`."""
        read = {}
        for root, *keys in syntax.references(node):
            if root not in names:
                continue
            self._note_home(file)
            path, value = _follow(names[root], root, keys)
            is_variable = path == [root] and root not in enclosed and not _OF_ONE_RUN.fullmatch(root)
            if is_variable and root in variables.varying and not _is_definition(value):
                read[root] = self.varying(root, value, variables)
            elif names[root] is gpc:  # its `config` will hold the file's values
                used = syntax.words(node) & self._config.values.keys() if keys[:1] == ["config"] else ()
                for key in sorted(used):
                    read[f"gpc.{key}"] = self.describe(self._config.values[key], key)
            else:
                read[".".join(path)] = self.describe(value, next(filter(is_secret, path), path[-1]))
        return [syntax.canonical(node), read]

    def _note_home(self, file: dict[str, Any]) -> None:
        """Note where a config file lies. A snapshot's `__file__` is its original's."""
        self._home = Path(file.get("__file__", self._config.path)).absolute().parent

    def varying(self, name: str, value: Any, variables: Variables) -> Any:
        """Describe how the variable came about. Its value counts too if it was read from a file."""
        statements = variables.varying[name]
        if id(statements) not in self._seen:
            self._seen[id(statements)] = statements, "itself"
            files = [(node, dict(variables.files[tree])) for node, tree in statements]
            described = [
                [self._code(node, file, file, variables) for node, file in files],
                self._items((each.key, each.value) for each in variables.overrides if each.name == name),
                any(reads_file(node) for node, _ in statements) and self.describe(value, name),
            ]
            self._seen[id(statements)] = statements, _hash_json(described)
        return self._seen[id(statements)][1]


def _follow(value: Any, root: str, keys: list[Any]) -> tuple[list[str], Any]:
    """Follow a reference through modules, dicts and plain attributes, whose other entries are not read."""
    path = [root]
    for key in keys:
        entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        is_library = isinstance(value, ModuleType) and not is_own_module(value.__name__)
        if is_library or callable(value) or key not in entries:
            break
        path, value = [*path, str(key)], entries[key]
    return path, value


def _imported(node: ast.AST, function: FunctionType) -> dict[str, Any]:
    """Run the imports of the user's own modules that stand inside a function."""
    names: dict[str, Any] = {}
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            is_own = any(is_own_module(alias.name) for alias in each.names)
        else:
            is_own = isinstance(each, ast.ImportFrom) and (each.level > 0 or is_own_module(each.module))
        if is_own:
            with contextlib.suppress(Exception):  # the function may never get there, or may expect that
                exec(ast.unparse(each), dict(function.__globals__), names)
    return names
