"""Differences in the checkpoints of releases 0.1.0 and 0.2.0."""

LEGACY_STATEFUL_CORRECTORS = ("il2m", "prototypes")
"""The built-in correctors that had notes in those releases, whose checkpoints did not store notes."""


def upgrade_generator_weights[Array](weights: dict[str, Array]) -> dict[str, Array]:
    """Return `weights` with the module name `painter` replaced by `generator`."""
    return {name.replace("painter", "generator", 1): array for name, array in weights.items()}
