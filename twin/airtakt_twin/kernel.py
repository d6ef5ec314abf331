"""The `kernel` decorator, which compiles every Numba function of the twin."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast, overload

import numba
from numba.extending import register_jitable
from platformdirs import user_cache_path

Function = TypeVar("Function", bound=Callable[..., Any])


@overload
def kernel(function: Function, /) -> Function: ...
@overload
def kernel(*, inline: bool = False, allocates: bool = True) -> Callable[[Function], Function]: ...
def kernel(function: Any = None, /, *, inline: bool = False, allocates: bool = True) -> Any:
    """Compile on first call, and cache the machine code in the user's cache directory.

    Numba's cache tracks one file, so it runs stale code after a callee in another file changes. This cache is
    keyed on the source of the function's module and of all project modules that it imports.

    An `inline` function is inlined into the calling kernels, and remains plain Python for other callers. It
    must not allocate. With `allocates=False` reference counting is disabled, so passing arrays has no
    overhead.
    """

    def compile_function(function: Function) -> Function:
        options = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates and not inline}
        if inline:
            return cast(Function, register_jitable(forceinline=True, **options)(function))
        previous_directory, numba.config.CACHE_DIR = (
            numba.config.CACHE_DIR,
            _get_cache_directory(function.__module__),
        )
        try:
            return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
        finally:
            numba.config.CACHE_DIR = previous_directory

    return compile_function if function is None else compile_function(function)


@cache
def _get_cache_directory(module: str) -> str:
    visited, pending = set(), [module]
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending += _list_project_imports(name)
    digest = hashlib.sha256("".join(map(_read_source, sorted(visited))).encode())
    return str(user_cache_path("airtakt") / "kernels" / digest.hexdigest()[:16])


@cache
def _read_source(module: str) -> str:
    return Path(inspect.getfile(sys.modules[module])).read_text(encoding="utf-8")


def _list_project_imports(module: str) -> list[str]:
    names = []
    for statement in ast.parse(_read_source(module)).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            names += [f"{statement.module}", *(f"{statement.module}.{a.name}" for a in statement.names)]
    return [name for name in names if name.startswith("airtakt") and name in sys.modules]
