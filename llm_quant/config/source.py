"""Run a config file, and the files it builds on, with overrides in force where they assign a name."""

import ast
import builtins
import codecs
import json
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from llm_quant.config.overrides import Override
from llm_quant.errors import InputError
from logging_hooks.redaction import remember_secrets

ORIGIN_MARK = "# llm-quant snapshot of "  # the last line of a sweep's copy, before the original's path
_OTHER_FORMATS = (".json", ".yaml", ".yml")  # Python would run many such files, and define nothing


@dataclass
class Source:
    """What a config file defines, and the names that its own code reads."""

    path: Path
    overrides: Sequence[Override]
    values: dict[str, Any] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    files: dict[Path, dict[str, Any]] = field(default_factory=dict)
    trees: dict[Path, ast.Module] = field(default_factory=dict)
    assignments: list[tuple[str, Path, int]] = field(default_factory=list)  # name, file and line, in order

    def overridden(self, name: str, value: Any) -> Any:
        for override in self.overrides:
            if override.name == name:
                value = override.apply(value)
        return value


class _Namespace(dict):
    """A config file's globals, which apply the overrides and note each top-level assignment and read."""

    def __init__(self, source: Source, **values: Any) -> None:
        super().__init__(**values)
        self._source = source

    def __setitem__(self, name: str, value: Any) -> None:
        frame = sys._getframe(1)
        if (file := Path(frame.f_code.co_filename)) in self._source.trees:
            self._source.assignments.append((name, file, frame.f_lineno))
        super().__setitem__(name, self._source.overridden(name, value))

    def __getitem__(self, name: str) -> Any:
        self._source.read.add(name)
        return super().__getitem__(name)


def config_source(function: FunctionType) -> Source | None:
    """Return the config that defined `function`, or None if no config did."""
    names = function.__globals__
    return names._source if isinstance(names, _Namespace) else None


def run_source(path: Path, overrides: Sequence[Override]) -> Source:
    if not path.is_file():
        raise InputError(f"{path}: there is no such config file.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"{path}: a config is a Python file. docs/migrating.md translates other tools' keys."
        )
    source = Source(path, overrides)
    try:
        namespace = _run_file(path.resolve(), source)
    except SyntaxError as error:
        raise InputError(f"{error.filename or path}, line {error.lineno or 1}: {error.msg}.") from None
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename) in source.files]
        where = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else path
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{where}: {kind}{error}{_advice_on_import(error)}") from None
    finally:  # also the `_private` ones, which other values and messages may repeat
        for values in (*source.files.values(), *({each.key: each.value} for each in overrides)):
            remember_secrets(values)
    # Once more at the end, since the file may have changed a dict after assigning it.
    source.values = {
        name: source.overridden(name, value)
        for name, value in namespace.items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    }
    return source


def _advice_on_import(error: Exception) -> str:
    """Say what replaces a module that the configs of ColossalAI's examples import."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package == "model":
        return (
            ". The models in the `model` package of ColossalAI's examples cannot run here. In their place, "
            "import quant_gpt2_small or another quant_gpt2_* from llm_quant.models, or set "
            'model = dict(type="QuantGPT"): they take pipelines and 1D tensor parallelism. '
            "A package of your own must lie beside the config."
        )
    return ". ColossalAI has since removed it, so remove the import." if package == "colossalai" else ""


def _run_file(path: Path, source: Source) -> dict[str, Any]:
    def import_sibling(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        sibling = path.parents[max(level - 1, 0)] / f"{name.replace('.', '/')}.py"
        plain_name = level == 0 and ("." in name or name in sys.modules or sibling == path)
        if plain_name or not sibling.is_file():
            if level:
                raise ImportError(f"there is no {sibling}. Write `from .base import *` to build on base.py.")
            return builtins.__import__(name, globals, locals, fromlist, level)
        return SimpleNamespace(**(source.files.get(sibling) or _run_file(sibling, source)))

    _allow_imports_beside(path)
    _allow_imports_beside(Path.cwd() / path.name)  # as the script that once loaded it would, from there
    # `__name__` must be a loaded module's, or a dataclass in the file could not be defined.
    builtin_names = {**vars(builtins), "__import__": import_sibling}
    content = path.read_bytes()
    namespace = _Namespace(
        source, __name__=__name__, __file__=_origin(path, content), __builtins__=builtin_names
    )
    source.files[path] = namespace
    source.trees[path] = tree = _parse(path, content)
    exec(compile(tree, path, "exec", dont_inherit=True), namespace)
    # With a `__name__`, torch.compile would look for the globals of the file's functions in that module.
    namespace.pop("__name__", None)
    return namespace


def _parse(path: Path, content: bytes) -> ast.Module:
    def fault(line: int | None, message: str) -> SyntaxError:
        return SyntaxError(message, (str(path), line, None, None))

    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        tree = ast.parse(content.decode("utf-16") if is_utf16 else content, path)
    except (SyntaxError, ValueError) as error:
        if not any(sign in str(error) for sign in ("null bytes", "can't decode byte")):
            raise
        raise fault(getattr(error, "lineno", 1), "the encoding is unclear. Save the file as UTF-8") from None
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    stores = Counter(name.id for name in names if isinstance(name.ctx, ast.Store))
    for node in tree.body:  # to Python, `MAX_STEPS: 100` is an annotation
        if not isinstance(node, ast.AnnAssign) or node.value is not None:
            continue
        if stores[name := ast.unparse(node.target)] <= 1:
            raise fault(node.lineno, f"`{name}: ...` sets nothing. Write `{name} = ...`")
    return tree


def _origin(path: Path, content: bytes) -> str:
    """Return the file's `__file__`. A snapshot gets its original's, to find the data and packages there."""
    last_line = content.rstrip().rpartition(b"\n")[2].decode(errors="replace")
    if not last_line.startswith(ORIGIN_MARK):
        return str(path)
    origin = json.loads(last_line.removeprefix(ORIGIN_MARK))
    _allow_imports_beside(Path(origin))
    return origin


def _allow_imports_beside(file: Path) -> None:
    """Add the file's folder to `sys.path` for good, since its hooks may import from there later."""
    if (folder := str(file.parent)) not in sys.path:
        sys.path.append(folder)
