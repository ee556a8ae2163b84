"""Limits on the size of a spec. They are set well above realistic use.

A new or lower limit applies only to submissions, since a study that an earlier release stored must still open.
"""

import re
from typing import Any

from cilcore.errors import InvalidInput

MAX_BODY_BYTES = 4 * 2**20
MAX_YAML_BYTES = 2**17  # For HTTP bodies. YAML is far slower to parse than JSON.
MAX_NESTING_DEPTH = 16
MAX_DOCUMENT_VALUES = 500_000
MAX_RUNS = 100_000
MAX_TASK_RESULTS = 5_000_000
MAX_ARMS_PER_CONDITION = 200
MAX_CONDITIONS = 100
MAX_STORED_CONDITIONS = 200  # In a study of release 0.2.0, each of 200 arms may be its own condition.
MAX_TOTAL_ARMS = 1_000  # An arm counts once for each condition.
MAX_AXES = 32
MIN_ALPHA = 1e-9
MAX_ALPHA = 0.999999
MAX_TRIALS = 200
MAX_SEARCHED_FIELDS = 20
MAX_CHOICES = 50
MAX_SEARCHED_VALUES = 1_500  # Values validated at submission, summed over all arms and conditions.
MAX_EXPANDED_CHARACTERS = 10_000_000
MAX_ORDERED_CLASSES = 5_000_000  # Distinct trainings x class orders x classes.
MAX_STAGE_DEPENDENCIES = 1_000_000
MAX_CLASS_ORDERS = 1_000
MAX_SEEDS = 10_000
MAX_EPOCHS = 10_000
MAX_BATCH_SIZE = 8_192
MAX_NOISY_COPIES = 64
MAX_NAME_LENGTH = 200
MAX_INTEGER = 2**31 - 1
_UNSTORABLE_CHARACTERS = re.compile(r"[\x00\ud800-\udfff]")


def check_expanded_size(character_count: int, field: str) -> None:
    """Limit the size of a spec in which shared fields are repeated for each condition, arm and searched value."""
    if character_count > MAX_EXPANDED_CHARACTERS:
        message = (
            f"the fields of all conditions, arms and searched values exceed {MAX_EXPANDED_CHARACTERS:,} characters"
        )
        raise InvalidInput(field, f"{message}; use fewer of them, or shorter lists and mappings")


def check_document(document: Any, max_values: int = MAX_DOCUMENT_VALUES, max_depth: int = MAX_NESTING_DEPTH) -> None:
    """Raise `InvalidInput` if `document` is not plain JSON, or is too deep or too large with its aliases expanded."""
    level = [document]
    value_count = 0
    for _ in range(max_depth):
        children: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                children += [*value, *value.values()]
            elif isinstance(value, list):
                children += value
            elif isinstance(value, str):
                if _UNSTORABLE_CHARACTERS.search(value):
                    raise InvalidInput("body", f"{value[:40]!a} holds a NUL or half a surrogate pair")
            elif not isinstance(value, int | float | None):
                raise InvalidInput("body", f"a value of type {type(value).__name__} is not valid JSON")
            if value_count + len(children) > max_values:
                raise InvalidInput("body", f"holds more than {max_values:,} values")
        if not children:
            return
        level = children
        value_count = value_count + len(children)
    raise InvalidInput("body", f"is nested more than {max_depth} levels deep")
