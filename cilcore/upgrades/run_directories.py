"""Convert the `study.json` of a run directory from format 1 (releases 0.1.0 and 0.2.0)."""

from cilcore.jsontypes import Json
from cilcore.upgrades.legacy_keys import compute_legacy_run_keys
from cilcore.upgrades.study_conditions import upgrade_study


def upgrade_study_file(stored: Json) -> Json:
    """Return `stored` with conditions and run keys if it has format 1, and unchanged otherwise."""
    if stored["format"] != 1:
        return stored
    return upgrade_study(stored) | {"keys": list(compute_legacy_run_keys(stored["spec"], stored["provenance"]))}
