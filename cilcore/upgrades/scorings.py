"""Convert the scoring settings that the database stores for a run."""

from cilcore.jsontypes import Json


def upgrade_scoring(stored: str | Json) -> Json:
    """Return `stored` as a mapping of scoring fields. Releases 0.1.0 and 0.2.0 stored only the corrector."""
    return {"corrector": stored} if isinstance(stored, str) or "kind" in stored else stored
