"""Build the pydantic model that validates a component's options, which are its keyword-only parameters."""

import ast
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict, create_model

from cilcore.errors import CilError
from cilcore.learn.plugins.imports import find_type_imports
from cilcore.learn.plugins.sources import read_text


def build_options_model(kind: str, code: Callable[..., Any]) -> type[BaseModel]:
    """Return the options model of `code`. Annotations of other parameters are not evaluated."""
    fields: dict[str, Any] = {}
    for name, parameter in _get_signature(code).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            try:
                fields[name] = _evaluate_annotation(annotation, code), default
            except Exception as error:
                message = f"the annotation of option `{name}` cannot be evaluated ({type(error).__name__}: {error})"
                raise CilError(f"{kind}: {message}; import its type, or remove the annotation") from error
    return create_model(kind, __config__=ConfigDict(extra="forbid"), **fields)


def _get_signature(code: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(code)
    except Exception:  # A deferred annotation can raise anything.
        from annotationlib import Format

    with suppress(TypeError):  # Even this format evaluates operators on constants, as in `"Tensor" | None`.
        return inspect.signature(code, annotation_format=Format.FORWARDREF)
    function = _get_function(code)
    nodes = ast.walk(ast.parse(read_text(function.__code__.co_filename)))
    definitions = [n for n in nodes if isinstance(n, ast.FunctionDef) and n.lineno >= function.__code__.co_firstlineno]
    options = min(definitions, key=lambda definition: definition.lineno).args.kwonlyargs
    function.__annotations__ = {option.arg: ast.unparse(option.annotation) for option in options if option.annotation}
    return inspect.signature(code)


def _get_function(code: Any) -> Any:
    return inspect.unwrap(code.__init__ if inspect.isclass(code) else code)


def _evaluate_annotation(annotation: Any, code: Any) -> Any:
    """Evaluate `annotation`, executing the `TYPE_CHECKING` imports that it needs in a copy of the module namespace."""
    function = _get_function(code)
    namespace = dict(getattr(function, "__globals__", {}))
    holder = SimpleNamespace(__annotations__={"option": annotation})
    while True:
        try:
            return get_type_hints(holder, namespace, namespace, include_extras=True)["option"]
        except NameError as error:
            file = namespace.get("__file__") or function.__code__.co_filename
            statements = find_type_imports(ast.parse(read_text(file)))
            if error.name in namespace or error.name not in statements:
                raise
            exec(ast.unparse(statements[error.name]), namespace)
