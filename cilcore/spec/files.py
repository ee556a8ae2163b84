"""Read and write YAML and JSON documents."""

import io
import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from cilcore.errors import InvalidInput
from cilcore.spec import limits

TAG_PREFIX = "tag:yaml.org,2002:"
TEXT_FIELDS = ("name", "description", "dataset", "dataset_hash", "condition")


class _Constructor(SafeConstructor):
    def construct_document(self, node: Any) -> Any:
        """Read the values of `TEXT_FIELDS` as strings, so that `name: 1.10` does not become 1.1."""
        arms = [
            arm
            for arms in _get_field_nodes(node, "arms", "conditions")
            if isinstance(arms, SequenceNode)
            for arm in arms.value
        ]
        for section in (node, *arms):
            for value in _get_field_nodes(section, *TEXT_FIELDS):
                if value.tag in (f"{TAG_PREFIX}int", f"{TAG_PREFIX}float", f"{TAG_PREFIX}bool"):
                    value.tag = f"{TAG_PREFIX}str"
        return super().construct_document(node)

    def build_string(self, node: Any) -> str:
        """Join surrogate pairs, which JSON uses to escape emoji and the YAML scanner leaves separate."""
        return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def flatten_mapping(self, node: Any) -> None:
        if getattr(node, "merge", None) is None:
            _validate_unique_keys(node)
        # Chained merge keys grow exponentially during loading, before `check_document` can apply its limits.
        super().flatten_mapping(node)
        if len(node.value) > 10_000:
            raise InvalidInput("", "a mapping holds more than 10,000 fields")


_Constructor.add_constructor(f"{TAG_PREFIX}str", _Constructor.build_string)
_Constructor.add_constructor(f"{TAG_PREFIX}timestamp", _Constructor.build_string)


def _get_field_nodes(section: Node, *fields: str) -> list[Node]:
    return [value for key, value in section.value if key.value in fields] if isinstance(section, MappingNode) else []


def _validate_unique_keys(section: MappingNode) -> None:
    """Raise on a duplicate key. ruamel's check skips any mapping that has a merge key."""
    line_by_key: dict[str, int] = {}
    for key in (key for key, _ in section.value if isinstance(key, ScalarNode)):
        if key.value in line_by_key:
            problem = f"duplicate key {key.value[:100]!r}, first given on line {line_by_key[key.value]}"
            raise ConstructorError(problem=problem, problem_mark=key.start_mark)
        line_by_key[key.value] = key.start_mark.line + 1


def parse_document(content: str | bytes, source: str) -> dict[str, Any]:
    """Parse `content` as YAML 1.2, which includes JSON: `1e-3` is a number, and `no` is a string.

    Args:
        content: The text, or its bytes in UTF-8 or UTF-16.
        source: The name to use in errors, such as a file's path.

    Raises:
        InvalidInput: `content` is malformed, has a duplicate key, is not a mapping or exceeds a limit.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.max_depth = limits.MAX_NESTING_DEPTH
    try:
        document = yaml.load(content)
    except MarkedYAMLError as error:
        raise InvalidInput(f"{source}, line {error.problem_mark.line + 1}", _format_yaml_error(error)) from None
    except ReaderError as error:
        raise InvalidInput(source, f"is not UTF-8 text (see position {error.position}); save it as UTF-8") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InvalidInput(source, str(error).splitlines()[0]) from None
    if not isinstance(document, dict):
        raise InvalidInput(source, "should be a mapping of fields, such as `dataset: digits`")
    limits.check_document(document)
    return document


def _format_yaml_error(error: MarkedYAMLError) -> str:
    """Reword the parser's message, which often points one line past the mistake or misidentifies it."""
    mark = error.problem_mark
    start = error.context_mark
    message = error.problem.split("\n")[0]
    if "'\\t'" in message:
        return "indent with spaces, not tabs"
    if start and start.line != mark.line:
        return f"{error.context} on line {start.line + 1}, {message}"
    if message.startswith("mapping values are not allowed"):
        return "unexpected ':'; check the indentation and the space after each colon, quote text, and comment with #"
    return message


def read_document(path: Path) -> dict[str, Any]:
    if path.stat().st_size > limits.MAX_BODY_BYTES:
        raise InvalidInput(str(path), f"is larger than {limits.MAX_BODY_BYTES:,} bytes")
    return parse_document(path.read_bytes(), str(path))


def dump_yaml(document: Any) -> str:
    """Serialize `document`, preserving the order of its fields."""
    if not isinstance(document, dict) or len(json.dumps(document)) > limits.MAX_YAML_BYTES:
        raise InvalidInput("body", f"should be a mapping of fields, of at most {limits.MAX_YAML_BYTES:,} bytes")
    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.default_flow_style = None if any(isinstance(value, dict | list) for value in document.values()) else False
    yaml.dump(document, text)
    return text.getvalue()
