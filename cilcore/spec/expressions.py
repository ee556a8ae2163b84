"""Evaluate the expressions in catalog entries, a subset of Python's that can neither call code nor loop."""

import ast
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

MAX_EXPRESSION_LENGTH = 300
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


@lru_cache(1024)
def _parse_expression(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise ValueError(f"an expression has at most {MAX_EXPRESSION_LENGTH} characters")
    try:
        return ast.parse(expression.strip(), mode="eval").body
    except SyntaxError as error:
        raise ValueError(f"{expression!r} is not an expression: {error.msg}") from None


@lru_cache(1024)
def list_variables(expression: str) -> tuple[str, ...]:
    """Return the dotted names in `expression`, in order. Raise `ValueError` if its syntax is not supported."""
    return tuple(dict.fromkeys(_walk_variables(_parse_expression(expression))))


def _walk_variables(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name() | ast.Attribute() if ast.unparse(node).replace(".", "").isidentifier():
            yield ast.unparse(node)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            for argument in arguments:
                yield from _walk_variables(argument)
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp() | ast.Tuple() | ast.List():
            for child in ast.iter_child_nodes(node):
                yield from _walk_variables(child)
        case _ if not (isinstance(node, ast.Constant | ast.boolop | ast.Load) or type(node) in _OPERATORS):
            raise ValueError(f"an expression cannot contain {ast.unparse(node) or type(node).__name__}")


def evaluate_expression(expression: str, get_variable: Callable[[str], Any]) -> Any:
    """Return the value of `expression`. `get_variable` receives each dotted name that is evaluated."""

    def evaluate_node(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value):
                return value
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [*map(evaluate_node, items)]
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return _FUNCTIONS[name](*map(evaluate_node, arguments))
            case ast.IfExp(test=test, body=body, orelse=alternative):
                return evaluate_node(body if evaluate_node(test) else alternative)
            case ast.UnaryOp(op=symbol, operand=operand):
                return _OPERATORS[type(symbol)](evaluate_node(operand))
            case ast.BinOp(left=left, op=symbol, right=right):  # Floats bound the size of a result.
                return _OPERATORS[type(symbol)](float(evaluate_node(left)), float(evaluate_node(right)))
            case ast.BoolOp(op=symbol, values=[*operands, last]):
                for value in map(evaluate_node, operands):
                    if bool(value) == isinstance(symbol, ast.Or):
                        return value
                return evaluate_node(last)
            case ast.Compare(left=left, ops=symbols, comparators=operands):
                values = [*map(evaluate_node, [left, *operands])]
                return all(_OPERATORS[type(symbol)](*values[index : index + 2]) for index, symbol in enumerate(symbols))
        return get_variable(ast.unparse(node))

    list_variables(expression)
    return evaluate_node(_parse_expression(expression))
