"""The caveat for results whose stages were trained under different versions of torch or timm."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from cilcore.jsontypes import Json
from cilcore.results.records import StageVersions
from cilcore.stats.formatting import format_list
from cilcore.stats.responses import ArmIdentity

RETRAIN_IN_SERVICE = "run `cil submit --fresh SPEC` while all workers have the same versions"
RETRAIN_LOCALLY = "run the spec with a new `--out` directory"


def describe_mixed_versions(
    arms: Sequence[Json],
    identities: Sequence[ArmIdentity],
    versions: Iterable[tuple[int, StageVersions]],
    retrain_hint: str,
) -> list[str]:
    """Return at most one caveat. `versions` holds (index into `arms`, library versions of one of its stages)."""
    rows: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for index, stage in sorted(versions):
        network = arms[index]["network"]
        rows["torch"][stage.torch][identities[index].row] = None
        if stage.kind != "generator" and (network if isinstance(network, str) else network["kind"]) == "timm":
            rows["timm"][stage.timm][identities[index].row] = None
    mixed = [
        f"{f'{library} {version}' if version else f'an unrecorded {library}'} ({format_list(list(version_rows), 3)})"
        for library, by_version in rows.items()
        for version, version_rows in by_version.items()
        if len(by_version) > 1
    ]
    if not mixed:
        return []
    return [
        f"Stages were trained under different versions, which may confound the comparison: {format_list(mixed, 8)}. "
        f"To train them all again, {retrain_hint}."
    ]
