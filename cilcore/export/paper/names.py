"""The names that papers use for methods, components and conditions, and the BibTeX entries that they cite."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from cilcore.jsontypes import Json
from cilcore.spec.files import parse_document
from cilcore.spec.recipe import ComponentConfig, Noise
from cilcore.stats.formatting import format_size, replace_underscores
from cilcore.stats.results_reader import ResultsReader

COMPONENT_ROLES = ("method", "selector", "corrector", "rebalance", "loss", "replay", "head")
_VIT_NAME = re.compile(r"(?:timm/)?vit_(tiny|small|base|large|huge)_patch(\d+)_(?:clip_)?\d+(?:\.|$)")
_NOISE_NAMES = {"gaussian": "Gaussian noise", "salt_pepper": "salt-and-pepper noise", "poisson": "Poisson noise"}


class Name(NamedTuple):
    text: str
    citation_keys: tuple[str, ...] = ()


@cache
def load_builtin_names() -> dict[tuple[str, str], Name]:
    """Return the entries of names.yaml by role and kind."""
    roles = parse_document(files(__package__).joinpath("names.yaml").read_text(encoding="utf-8"), "names")
    return {(role, kind): Name(text, tuple(keys)) for role in roles for kind, (text, *keys) in roles[role].items()}


@cache
def load_builtin_references() -> dict[str, str]:
    """Return the entries of references.bib by citation key."""
    text = files(__package__).joinpath("references.bib").read_text(encoding="utf-8")
    return {_get_citation_key(entry): entry.strip() for entry in text.split("\n\n")}


def _get_citation_key(entry: str) -> str:
    return entry.partition("{")[2].partition(",")[0].strip()


def get_kind(component: Any) -> str:
    return ComponentConfig.from_value(component).kind if component else "none"


class PaperNames:
    """The display names of one study. A name that a user wrote is kept, unless it spells a component's name.

    Attributes:
        rows: The name of each row, by its name in the statistics.
        conditions: The name of each condition, by its name in the statistics.
        references: The BibTeX entries of the built-in components and the study's plug-ins, by citation key.
    """

    def __init__(self, reader: ResultsReader) -> None:
        self.references = dict(load_builtin_references())
        self._components = dict(load_builtin_names())
        for entry in reader.provenance["components"]:
            name = self.get_component(entry["role"], entry["kind"])
            if citation := entry.get("citation"):
                self.references[_get_citation_key(citation)] = citation.strip()
                name = Name(name.text, (_get_citation_key(citation),))
            self._components[entry["role"], entry["kind"]] = name._replace(text=entry.get("display_name") or name.text)
        arms = {identity.row: arm for identity, arm in zip(reader.identities, reader.spec["arms"], strict=True)}
        self.rows = _replace_duplicates({row: self._build_row_name(row, arm) for row, arm in arms.items()})
        self.conditions = self._build_condition_names(reader.spec, reader.provenance)

    def get_component(self, role: str, component: Any) -> Name:
        kind = get_kind(component)
        return self._components.get((role, kind)) or Name(kind[0].upper() + replace_underscores(kind[1:]))

    def get_dataset(self, dataset: str) -> Name:
        return self._components.get(("dataset", _normalize_name(dataset)), Name(dataset))

    def get_network(self, network: Any) -> Name:
        config = ComponentConfig.from_value(network)
        if config.kind not in ("timm", "clip"):
            return self.get_component("network", network)
        if not (match := _VIT_NAME.match(model := str(config.options["name"]))):
            return Name(model)
        size = "Ti" if match[1] == "tiny" else match[1][0].upper()
        text = f"{'CLIP ' * (config.kind == 'clip')}ViT-{size}/{match[2]}"
        return Name(text, self._components["network", "clip" if config.kind == "clip" else "vit"].citation_keys)

    def _build_row_name(self, row: str, arm: Json) -> Name:
        """Convert a name such as "herding+bic_an+weight=4" to "Herding + BiC-AN (weight=4)"."""
        known = {get_kind(arm[role]): self.get_component(role, arm[role]) for role in reversed(COMPONENT_ROLES)}
        known |= {get_kind(arm["network"]): self.get_network(arm["network"]), "baseline": Name("Baseline")}
        known.pop("none", None)
        known |= {_normalize_name(name.text): name for name in known.values()}
        parts = re.split(r"(?<=[^+])(?<!\de)\+(?=[^+])", row)  # Not within "DER++" or "1e+06".
        titles = [part for part in parts if "=" not in part]
        settings = [part for part in parts if "=" in part]
        unused_roles = [axis for axis, level in arm["levels"].items() if level == "none"]
        if len(unused_roles) == titles.count("none"):
            titles = [title for title in titles if title != "none"]
            settings += [f"no {role}" for role in unused_roles if arm["method"]]
        method = get_kind(arm["method"]) if arm["method"] else None
        if arm["levels"] and method not in titles and known.keys() >= set(titles):  # The grid generated the whole name.
            titles = [method, *titles] if method else titles or ["baseline"]
        names = [known.get(title) or known.get(_normalize_name(title)) or Name(title) for title in titles]
        if not arm["levels"] and names == [Name(title) for title in titles]:
            return Name(row)
        text = " + ".join(name.text for name in names) + (f" ({', '.join(settings)})" if settings else "")
        return Name(text, names[-1].citation_keys)  # A citation refers to the name that it follows.

    def _build_condition_names(self, spec: Json, provenance: Json) -> dict[str | None, Name]:
        """Name each condition by its title or its protocol, and by the settings in which the conditions differ."""
        conditions = {condition["name"]: condition for condition in spec["conditions"]} or {None: spec["arms"][0]}
        written = (provenance["origin"]["document"] or {}).get("conditions") or []
        # The conditions of a resolved spec have `levels`, and their names may be generated.
        titles = sorted((str(item["name"]) for item in written if item.get("name") and "levels" not in item), key=len)
        groups: dict[str | None, dict[str | None, list[str]]] = {}
        for name, condition in conditions.items():
            title = next((title for title in reversed(titles) if name and name.startswith(title)), None)
            protocol = f"{self.get_dataset(condition['dataset']).text} {format_scenario(condition['scenario'])}"
            groups.setdefault(title, {})[name] = [title or protocol, *self._list_settings(condition)]
        names = {}
        for group in groups.values():
            is_shown = [
                index == 0 or len(set(values)) > 1 for index, values in enumerate(zip(*group.values(), strict=True))
            ]
            for name, parts in group.items():
                names[name] = Name(
                    ", ".join(part for part, shown in zip(parts, is_shown, strict=True) if shown and part)
                )
        return _replace_duplicates(names)

    def _list_settings(self, condition: Json) -> list[str]:
        noise = Noise(**condition["noise"]) if condition["noise"] else None
        return [
            "clean" if noise is None or noise.is_noop else format_noise(noise),
            "noisy test" if noise and noise.on_test and not noise.is_noop else "",
            f"{100 * condition['label_noise']:g}% label noise" if condition["label_noise"] else "",
            format_memory(condition["memory"]),
            self.get_network(condition["network"]).text,
        ]

    def format_bibliography(self, citation_keys: Iterable[str]) -> str:
        return "\n".join(f"{self.references[key]}\n" for key in sorted(set(citation_keys)))


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.casefold())


def _replace_duplicates[Key: str | None](names: Mapping[Key, Name]) -> dict[Key, Name]:
    """Use the key as the text of each name that is not unique."""
    counts = Counter(name.text for name in names.values())
    return {key: name._replace(text=str(key)) if counts[name.text] > 1 else name for key, name in names.items()}


def get_task_sizes(scenario: Json) -> tuple[int, list[int]]:
    """Return the class count of task 0, and those of the later tasks. An integer `increment` gives one item."""
    first, increment = scenario["base_classes"], scenario["increment"]
    if not isinstance(increment, list):
        return first or increment, [increment]
    return (first, increment) if first else (increment[0], increment[1:])


def format_scenario(scenario: Json) -> str:
    """Format `scenario` in the field's notation, such as "B50 Inc10". B0 means that all tasks have the same size."""
    kind = scenario.get("kind", "class")
    parts = [] if kind == "class" else ["Domain-IL" if kind == "domain" else replace_underscores(kind)]
    if kind != "domain":
        first, later = get_task_sizes(scenario)
        is_uniform = {first} == set(later) and scenario["base"] == "keep"
        parts.append(f"B{0 if is_uniform else first}" + f" Inc{'-'.join(map(str, later))}" * bool(later))
    if shots := scenario.get("shots"):
        parts.append(f"{shots}-shot")
    if imbalance := scenario.get("imbalance"):
        parts.append(f"{imbalance['order']} LT {imbalance['ratio']:g}")
    if tasks := scenario.get("tasks"):
        parts.append(f"({tasks} tasks)")
    return " ".join(parts)


def format_noise(noise: Noise) -> str:
    if noise.kind == "blur":
        return f"blur (\N{GREEK SMALL LETTER SIGMA}={noise.sigma:g})"
    strength = {"salt_pepper": f" ({100 * noise.amount:g}%)", "poisson": ""}.get(
        noise.kind, f" (σ²={noise.variance:g})"
    )
    return _NOISE_NAMES.get(noise.kind, f"{noise.kind} noise") + strength


def format_memory(memory: Json | None) -> str:
    if not memory:
        return "no memory"
    if byte_count := memory.get("bytes"):
        return format_size(byte_count)
    return f"{memory['total']:,} exemplars" if memory.get("total") else f"{memory['per_class']:,} per class"
