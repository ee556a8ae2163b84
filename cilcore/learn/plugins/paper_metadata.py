"""Remove `display_name` and `citation` from the texts that a plug-in's version hashes, since they affect no result."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, chain
from typing import get_args

from cilcore.spec.catalog import Role

PAPER_FIELDS = {"display_name", "citation"}
_DECORATOR_NAMES = {*get_args(Role), "register_component"}


def remove_paper_metadata(texts: list[str]) -> list[str]:
    """Return `texts` without the decorators' `PAPER_FIELDS`, and without the global variables that only they read.

    Each text is a module's source, or a single line `name=value` without a line break.
    """
    if not any(field in text for text in texts for field in PAPER_FIELDS):
        return texts
    trees: dict[str, ast.Module] = {}
    for text in texts:
        with suppress(SyntaxError, ValueError):
            trees |= {text: ast.parse(text)} if "\n" in text else {}
    keywords = {text: list(_find_keywords(tree)) for text, tree in trees.items()}
    keyword_nodes = {node for keyword in chain(*keywords.values()) for node in ast.walk(keyword)}
    other_nodes = {node for tree in trees.values() for node in ast.walk(tree)} - keyword_nodes
    variables = set(map(_get_loaded_name, keyword_nodes)) - set(map(_get_loaded_name, other_nodes))
    return [
        _remove_nodes(text, [*keywords[text], *_find_assignments(trees[text], variables)]) if text in trees else text
        for text in texts
        if "\n" in text or text.partition("=")[0] not in variables
    ]


def _get_loaded_name(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name):
            return name
    return ""


def _find_keywords(tree: ast.Module) -> Iterator[ast.keyword]:
    for node in ast.walk(tree):
        for call in [node.func] if isinstance(node, ast.Call) else getattr(node, "decorator_list", []):
            if isinstance(call, ast.Call) and _get_loaded_name(call.func) in _DECORATOR_NAMES:
                yield from (keyword for keyword in call.keywords if keyword.arg in PAPER_FIELDS)


def _find_assignments(tree: ast.Module, variables: set[str]) -> Iterator[ast.stmt]:
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if name in variables:
                yield node


def _remove_nodes(text: str, nodes: list[ast.keyword | ast.stmt]) -> str:
    """Remove each node together with the comma and the whitespace before it."""
    content = text.encode()  # `col_offset` counts UTF-8 bytes.
    offsets = [0, 0, *accumulate(map(len, content.splitlines(keepends=True)))]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        assert node.end_lineno and node.end_col_offset
        before = content[: offsets[node.lineno] + node.col_offset].rstrip().removesuffix(b",")
        content = before + content[offsets[node.end_lineno] + node.end_col_offset :]
    return content.decode()
