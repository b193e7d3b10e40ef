"""JIT decorators for hot loops, with a disk cache that is keyed by all transitive dependencies.

numba's cache checks only the file of the cached function, so it runs stale code after a callee in
another file changes. Here the key is a digest of every function and constant that is reachable.
"""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, cast
from weakref import WeakSet

import numba
import numpy as np
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.runtime import rtsys
from numba.core.typing import make_concrete_template
from numba.extending import is_jitted

VECTOR = numba.float64[::1]
MATRIX = numba.float64[:, ::1]
INT_VECTOR = numba.int64[::1]
INT_MATRIX = numba.int64[:, ::1]

_PROJECT_PACKAGES = ("plants", "qcontrol")
_CACHEABLE: WeakSet[FunctionType] = WeakSet()  # the kernels of this project
_ENTRY_POINTS: dict[Any, tuple[Any, Any]] = {}  # each loop's most recent signature and entry point


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that allocates no arrays.

    Reference counting is disabled, which saves an atomic operation per array passed to a callee.
    """
    return _compile_kernel(function, _nrt=False)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a kernel that is inlined into its callers, to avoid the cost of passing arrays."""
    return _compile_kernel(function, _nrt=False, forceinline=True)


def allocating_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that creates arrays or assigns slices."""
    return _compile_kernel(function)


def get_typed_entry_point[Function: Callable[..., Any]](
    function: Function, signature: Any
) -> Function:
    """Return a kernel's entry point for one signature, compiling it on first use.

    Call a loop that takes a plant's functions through this entry point. The signature types them as
    function pointers, so the loop is compiled once for all plants.
    """
    # Hashing or normalizing a signature takes longer than a short loop, so compare identities.
    known_signature, entry_point = _ENTRY_POINTS.get(function, (None, None))
    if known_signature is not signature:
        cast(Any, function).targetoptions["no_cfunc_wrapper"] = True  # a loop is never a pointer
        entry_point = cast(Any, function).compile(signature)
        _ENTRY_POINTS[function] = signature, entry_point
    return cast(Function, entry_point)


def get_package_name(function: Callable[..., Any]) -> str:
    """Return the top-level package that defines a function."""
    return (getattr(function, "__module__", None) or "").split(".")[0]


def is_built_in(function: Callable[..., Any]) -> bool:
    """Return whether `function` is defined in this project."""
    return get_package_name(function) in _PROJECT_PACKAGES


def get_referenced_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested = (
        get_referenced_names(constant)
        for constant in code.co_consts
        if isinstance(constant, CodeType)
    )
    return set(code.co_names).union(*nested)


def resolve_globals(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `names` that a module's `namespace` defines.

    A lazy import is resolved and stored in `namespace`, as executing the name would do. Its proxy
    would hide a callee or a constant from the cache key, and numba cannot type it.
    """
    values = {}
    for name in names:
        if name in namespace:
            value: Any = namespace[name]
            if isinstance(value, LazyImportType):
                namespace[name] = value.resolve()
            values[name] = namespace[name]
    return values


def _compile_kernel[Function: Callable[..., Any]](function: Function, **options: bool) -> Function:
    python_function = cast(FunctionType, function)
    if is_built_in(python_function):
        # Hash the source now: an upgrade may replace the file before the first call.
        _hash_file(inspect.getfile(python_function))
        _CACHEABLE.add(python_function)
    if python_function.__closure__:
        # Two closures of one factory would otherwise share a symbol when loaded from the cache.
        captured = [_describe_value(cell.cell_contents) for cell in python_function.__closure__]
        python_function.__qualname__ = f"{python_function.__name__}_{_hash_strings(captured)}"
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    if is_jitted(dispatcher):  # not under NUMBA_DISABLE_JIT
        _CalleeCompiler(dispatcher)
        dispatcher._cache = _DigestCache(python_function)
        _disable_literal_specialization(dispatcher)
        _cache_function_pointers(dispatcher)
    return cast(Function, dispatcher)


def _disable_literal_specialization(dispatcher: Any) -> None:
    # numba would compile a callee again for each constant passed to it, which LLVM folds anyway.
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda arguments, keywords: template(
        tuple(map(numba.types.unliteral, arguments)), keywords
    )


def _cache_function_pointers(dispatcher: Any) -> None:
    # numba would repeat both look-ups whenever a kernel is passed as an argument.
    get_compile_result = dispatcher.get_compile_result

    def get_with_cached_symbols(signature: Any) -> Any:
        result = get_compile_result(signature)
        library = result.library
        library.get_pointer_to_function = functools.cache(library.get_pointer_to_function)
        return result

    dispatcher.get_compile_result = functools.cache(get_with_cached_symbols)


class _CacheEntry(FunctionCache):  # type: ignore[misc]
    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method imports numba's entire compiler, which doubles the warm start time.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        # numba's key includes a closure's cells, which differ in every process.
        return codegen.magic_tuple()


class _DigestCache(NullCache):  # type: ignore[misc]
    """One entry per digest and signature. A corrupt or read-only cache causes a recompilation."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            if entry := self._get_entry(signature):
                return entry.load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            if entry := self._get_entry(signature):
                entry.flush()  # replaces a corrupt index
                entry.save_overload(signature, compiled)

    def _get_entry(self, signature: Any) -> _CacheEntry | None:
        dependencies = _collect_dependencies(self._function, {})
        if not all(function in _CACHEABLE for function in dependencies):
            return None
        parts = [repr(signature), self._function.__qualname__, _hash_file(__file__)]
        for function, constants in dependencies.items():
            parts += [_hash_file(inspect.getfile(function)), *constants]
        keyed_function = FunctionType(
            self._function.__code__, {}, closure=self._function.__closure__
        )
        keyed_function.__qualname__ = f"{self._function.__name__}-{_hash_strings(parts)}"
        return _CacheEntry(keyed_function)


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """LLVM IR that is linked into its callers, and only there optimized and compiled."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _CalleeCompiler:
    """Compiles a kernel for calls from other kernels, by replacing two methods of its dispatcher.

    numba would generate a Python wrapper and machine code for each callee, which no caller uses.
    """

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._results: dict[tuple[Any, ...], Any] = {}
        self._get_default_template = dispatcher.get_call_template
        self._get_default_overload = dispatcher.get_overload
        dispatcher.get_call_template = self._get_call_template
        dispatcher.get_overload = self._get_overload

    def _get_call_template(self, arguments: Any, keywords: Any) -> Any:
        callers = self._dispatcher.typingctx.callstack
        # An uncached caller is compiled in every process, so it gains from cached callees.
        if not callers or not _is_cacheable(callers[len(callers) - 1].func_id.func):
            return self._get_default_template(arguments, keywords)
        python_signature, arguments = self._dispatcher.fold_argument_types(arguments, keywords)
        if (key := tuple(arguments)) not in self._results:
            self._results[key] = self._compile_for_linking(key)
        name = self._dispatcher.py_func.__name__
        template = make_concrete_template(name, name, [self._results[key].signature])
        return template, python_signature, arguments, {}

    def _get_overload(self, arguments: Any) -> Any:
        result = self._results.get(arguments) if isinstance(arguments, tuple) else None
        return result.fndesc if result else self._get_default_overload(arguments)

    def _compile_for_linking(self, arguments: tuple[Any, ...]) -> Any:
        dispatcher, flags = self._dispatcher, Flags()
        function, context = dispatcher.py_func, dispatcher.targetctx
        dispatcher.targetdescr.options.parse_as_flags(flags, dispatcher.targetoptions)
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        library = _LinkOnlyLibrary(context.codegen(), function.__qualname__)
        result = compile_extra(
            dispatcher.typingctx, context, function, arguments, None, flags, {}, library
        )
        context.insert_user_function(result.fndesc, result.fndesc, [library])
        return result


def _is_cacheable(function: FunctionType) -> bool:
    return function in _CACHEABLE and all(
        dependency in _CACHEABLE for dependency in _collect_dependencies(function, {})
    )


def _collect_dependencies(
    function: FunctionType, dependencies: dict[FunctionType, list[str]]
) -> dict[FunctionType, list[str]]:
    """Map each function reachable from `function` to the constants that numba freezes into it."""
    if function not in dependencies:
        dependencies[function] = []
        for value in _iterate_references(function):
            if is_jitted(value):
                _collect_dependencies(value.py_func, dependencies)
            elif isinstance(value, FunctionType) and is_built_in(value):  # has its own lowering
                dependencies[function].append(_hash_file(inspect.getfile(value)))
            elif not callable(value) and not isinstance(value, ModuleType):
                dependencies[function].append(_describe_value(value))
    return dependencies


def _iterate_references(function: FunctionType) -> Iterator[Any]:
    names = sorted(get_referenced_names(function.__code__))
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for value in resolve_globals(function.__globals__, names).values():
        yield value
        if isinstance(value, ModuleType) and value.__name__.split(".")[0] in _PROJECT_PACKAGES:
            yield from resolve_globals(vars(value), names).values()


def _describe_value(value: Any) -> str:
    if is_jitted(value):
        return f"{value.py_func.__module__}.{value.py_func.__qualname__}"
    return repr(value.tolist() if hasattr(value, "tolist") else value)


@functools.cache
def _hash_file(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _hash_strings(parts: list[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


@inlined
def to_unsigned(index: int) -> Any:
    """Cast an index to unsigned, which removes numba's check for negative-index wraparound."""
    return np.uint64(index)


@inlined
def copy_values(source: Any, destination: Any) -> None:
    """Copy one vector to another. A slice assignment would need reference counting."""
    for index in range(len(source)):
        destination[index] = source[index]
