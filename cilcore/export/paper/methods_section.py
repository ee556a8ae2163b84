"""The paragraph for a paper's methods section: the protocol, the tuning budget, the test and the caveats, in LaTeX."""

import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence

from cilcore.export.paper.names import COMPONENT_ROLES, Name, PaperNames, format_noise, get_kind, get_task_sizes
from cilcore.export.paper.table import get_row_name
from cilcore.export.paper.typesetting import PROVIDE_CITEP, escape_latex, find_citation_keys, format_inline_name
from cilcore.jsontypes import Json
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.recipe import ComponentConfig, Noise, Scenario
from cilcore.spec.resolution.layers import describe_benchmark_differences
from cilcore.spec.resolution.searches import find_grid_tuning_warning
from cilcore.stats.arms import get_order_unit
from cilcore.stats.formatting import format_count, format_list, format_size, replace_underscores
from cilcore.stats.queries import StatisticsQuery
from cilcore.stats.responses import NoteKind, Paired
from cilcore.stats.results_reader import ResultsReader

_METRIC_DEFINITIONS = {
    "average_incremental_accuracy": "average incremental accuracy (the mean over tasks of the accuracy on all tasks "
    "learned so far)",
    "final_accuracy": "last accuracy (after the final task)",
    "forgetting": "forgetting (the mean drop of a task's accuracy from its best earlier value to its final value)",
}
_CAVEATS: dict[NoteKind, str] = {
    "provisional": "The results are provisional, because some runs have not finished.",
    "scoring": "The methods are not all evaluated on the same images.",
    "metric_options": "The methods do not all compute their metrics with the same options.",
    "generators": "The generative models are trained once and shared by all repetitions, so the reported variation "
    "excludes that of their training.",
    "versions": "The runs did not all use the same library versions.",
    "one_order": "The results are from a single class order and may not generalize to others.",
    "unbalanced": "The means are not all based on the same runs; each test uses the runs that its two methods share.",
}
_ALL_IMAGES = 10**9  # The `memory.per_class` of the method `joint`.


def format_methods_section(
    reader: ResultsReader, query: StatisticsQuery, tests: Sequence[Paired], names: PaperNames
) -> str:
    """Return the paragraph for the arms that `query` selects. `tests` are those of the table."""
    writer = _ParagraphWriter(reader, query, tests, names)
    sentences = [
        *writer.describe_protocol(),
        *writer.describe_training(),
        *writer.describe_tuning(),
        *writer.describe_evaluation(),
        *writer.describe_tests(),
        *writer.describe_caveats(),
    ]
    lines = (textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False) for text in sentences)
    # Without sloppypar, a list of names that cannot be hyphenated may exceed the line.
    return "\n".join([rf"\begin{{sloppypar}}{PROVIDE_CITEP}%", *lines, r"\end{sloppypar}", ""])


def _join_items(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    return format_list(unique, len(unique))


def _get_epochs(arm: Json) -> tuple[int, int]:
    """Return the epochs of task 0 and of later tasks. A frozen network's head is unused if only task 0 trains it."""
    first, later = (arm["training"][phase]["epochs"] for phase in ("base", "incremental"))
    return first if later or not ComponentConfig.from_value(arm["network"]).is_frozen else 0, later


def _describe_split(arm: Json) -> str:
    scenario = arm["scenario"]
    if scenario.get("kind") == "domain":
        clause = "each task contains all classes in one new domain"
    else:
        first, later = get_task_sizes(scenario)
        classes = f"{first} class{'es' * (first != 1)}"
        sizes = format_list(list(map(str, later)), len(later))
        later_clause = f"{'each later task adds' if len(later) == 1 else 'the later tasks add'} {sizes or 'none'}"
        if scenario["base"] == "pretrain":
            clause = f"the first task pretrains on {classes} and is never evaluated, and {later_clause}"
        elif later == [first]:
            clause = f"each task adds {classes}"
        else:
            clause = f"the first task has {classes} and {later_clause}"
        if (kind := scenario.get("kind", "class")) != "class":
            options = (f"{name}={value}" for name, value in scenario.items() if name not in Scenario.model_fields)
            clause += f" (scenario {format_inline_name(Name(', '.join([kind, *options])))})"
    return clause + (f", up to {format_count(scenario['tasks'], 'evaluated task')}" if scenario["tasks"] else "")


def _describe_shots(arm: Json) -> str | None:
    shots = arm["scenario"].get("shots")
    return shots and f"tasks after the first have at most {format_count(shots, 'training image')} per class"


def _describe_imbalance(arm: Json) -> str | None:
    if not (imbalance := arm["scenario"].get("imbalance")):
        return None
    order = "the largest classes arrive first" if imbalance["order"] == "ordered" else "their order is shuffled"
    return f"the class sizes decay exponentially to {imbalance['ratio']:g} times the largest, and {order}"


def _describe_noise(arm: Json) -> str | None:
    if not arm["noise"] or (noise := Noise(**arm["noise"])).is_noop:
        return None
    images = f"{100 * noise.share:g}% of " * (noise.share < 1) + f"the training{' and test' * noise.on_test} images"
    exception = ", except for training in the first task" * arm["scenario"]["clean_base"]
    return escape_latex(f"{format_noise(noise)} is applied to {images}{exception}")


def _describe_label_noise(arm: Json) -> str | None:
    fraction = arm["label_noise"]
    return rf"{100 * fraction:g}\% of the training labels are replaced by others of the same task" if fraction else None


def _describe_frozen_features(arm: Json) -> str | None:
    """Return a clause for `network.frozen`, which is false if a method adds prompts or adapters to fixed weights."""
    is_frozen = ComponentConfig.from_value(arm["network"]).is_frozen
    return "the backbone is used as a fixed feature extractor" if is_frozen else None


def _describe_memory(arm: Json) -> str | None:
    if not (memory := arm["memory"]):
        return None
    if memory.get("bytes"):
        return f"the model and everything that it stores are limited to {format_size(memory['bytes'])}"
    if memory.get("total"):
        return f"the memory holds {format_count(memory['total'], 'exemplar')} in total"
    count = memory["per_class"]
    return (
        f"the memory holds {'all images' if count >= _ALL_IMAGES else format_count(count, 'exemplar') + ' per class'}"
    )


class _ParagraphWriter:
    """Each public method yields the sentences of one topic."""

    def __init__(
        self, reader: ResultsReader, query: StatisticsQuery, tests: Sequence[Paired], names: PaperNames
    ) -> None:
        self._spec = reader.spec
        self._datasets = reader.provenance["datasets"]
        self._tests = tests
        self._names = names
        self._arms = [
            reader.spec["arms"][index] | {"row": reader.identities[index].row} for index in reader.select_arms(query)
        ]
        self._search_report = reader.get_trials(query)
        self._note_kinds = {note.kind for test in tests for note in test.notes}

    def _join_rows(self, rows: Iterable[str]) -> str:
        return _join_items(format_inline_name(self._names.rows[row]) for row in rows)

    def _describe_setting(self, describe: Callable[[Json], str | None], arms: Sequence[Json] = ()) -> Iterator[str]:
        """Yield a sentence for each clause that `describe` returns, with the rows and conditions that it applies to.

        The most common clause needs no scope if it occurs in every condition. The others are then its exceptions.
        """
        rows_by_condition: dict[str | None, list[str]] = {}
        scopes: dict[str | None, dict[str | None, list[str]]] = {}
        for arm in arms or self._arms:
            rows_by_condition.setdefault(arm["condition"], []).append(arm["row"])
            scopes.setdefault(describe(arm), {}).setdefault(arm["condition"], []).append(arm["row"])
        default = max(scopes, key=lambda clause: sum(map(len, scopes[clause].values())))
        if default and None not in scopes and len(scopes[default]) == len(rows_by_condition):
            del scopes[default]
            yield f"{default[0].upper()}{default[1:]}."
        for clause, scope in scopes.items():
            conditions_by_rows: dict[str, list[str]] = {}
            for condition, rows in scope.items():
                row_scope = "" if rows == rows_by_condition[condition] else f"for {self._join_rows(rows)} "
                name = format_inline_name(self._names.conditions[condition])
                conditions_by_rows.setdefault(row_scope, []).append(f"``{name}''" if "," in name else name)
            scope_text = " and ".join(
                (rows + f"in {_join_items(conditions)}" * (len(conditions) < len(rows_by_condition))).strip()
                for rows, conditions in conditions_by_rows.items()
            )
            if clause:
                yield f"{scope_text[0].upper()}{scope_text[1:]}, {clause}."

    def _cite_row(self, arm: Json) -> str:
        """Return the name of the arm's row with its citations, and the method that it extends if the name omits it."""
        name = self._names.rows[arm["row"]]
        method = self._names.get_component("method", arm["method"])
        is_uncited = method.citation_keys not in ((), name.citation_keys)
        if is_uncited and name.text.startswith(f"{method.text} + "):
            name = name._replace(text=name.text.removeprefix(method.text))
            return format_inline_name(method, True) + format_inline_name(name, True)
        return format_inline_name(name, True) + f" (based on {format_inline_name(method, True)})" * is_uncited

    def describe_protocol(self) -> Iterator[str]:
        names = self._names
        datasets = _join_items(format_inline_name(names.get_dataset(arm["dataset"]), True) for arm in self._arms)
        methods = _join_items(self._cite_row(arm) for arm in self._arms if not arm["bound"])
        bounds = _join_items(self._cite_row(arm) for arm in self._arms if arm["bound"])
        yield f"We evaluate {methods or bounds} on {datasets}."
        cited_keys = set(find_citation_keys(methods + bounds))
        components = (names.get_component(role, arm[role]) for arm in self._arms for role in COMPONENT_ROLES)
        if uncited := [item for item in components if not cited_keys.issuperset(item.citation_keys)]:
            yield f"Their components include {_join_items(format_inline_name(item, True) for item in uncited)}."
        if methods and bounds:
            yield f"For reference, we also report {bounds}, which we neither rank nor test."
        if len({arm["dataset"] for arm in self._arms}) > 1:  # A title need not name its condition's dataset.
            yield from self._describe_setting(
                lambda arm: (
                    None
                    if (dataset := names.get_dataset(arm["dataset"])).text in names.conditions[arm["condition"]].text
                    else f"the dataset is {format_inline_name(dataset)}"
                )
            )
        for describe in (_describe_split, _describe_shots, _describe_imbalance, _describe_noise, _describe_label_noise):
            yield from self._describe_setting(describe)

    def describe_training(self) -> Iterator[str]:
        def describe_network(arm: Json) -> str:
            network = arm["network"]
            name = self._names.get_network(network)
            weights = get_kind(network) in ("timm", "clip") and (network.get("weights") or network["name"])
            checkpoint = str(weights or name.text).partition("@")[0]
            source = f" ({format_inline_name(Name(checkpoint))})" * (checkpoint != name.text)
            return f"the backbone is {format_inline_name(name, True)}{source}"

        def describe_schedule(arm: Json) -> str:
            first, later = _get_epochs(arm)
            if not (first or later):
                return "the network is not trained"
            epochs = f"{format_count(first, 'epoch')} " + (
                "per task" if first == later else f"in the first task and {later or 'none'} in later tasks"
            )
            return f"the training budget is {epochs}"

        def describe_optimizer(arm: Json) -> str:
            optimizer = format_inline_name(self._names.get_component("optimizer", arm["training"]["optimizer"]))
            return f"optimization uses {optimizer} with batches of {arm['training']['batch_size']} images"

        yield from self._describe_setting(describe_network)
        yield from self._describe_setting(_describe_frozen_features)
        yield from self._describe_setting(describe_schedule)
        if trained_arms := [arm for arm in self._arms if any(_get_epochs(arm))]:
            yield from self._describe_setting(describe_optimizer, trained_arms)
        if arms_with_memory := [arm for arm in self._arms if arm["memory"]]:
            yield from self._describe_setting(_describe_memory, arms_with_memory)
        yield from self._describe_setting(
            lambda arm: "no exemplars are stored" if get_kind(arm["selector"]) == "none" else None
        )

    def describe_tuning(self) -> Iterator[str]:
        tuning, searches = self._search_report.tuning, self._search_report.searches
        if tuning is None:
            yield "No hyperparameter search was run."
            return
        tuned_rows = {search.row for search in searches}
        is_complete = tuned_rows >= {arm["row"] for arm in self._arms}
        subject = "every method" if is_complete else self._join_rows(search.row for search in searches)
        is_exhausted = any(len(search.trials) < tuning.trials for search in searches)
        dataset = f" of {format_inline_name(self._names.get_dataset(tuning.dataset), True)}" if tuning.dataset else ""
        unit = get_order_unit(self._spec)
        yield (
            f"The hyperparameters of {subject} are tuned with {'up to ' * is_exhausted}{tuning.trials} trials per "
            f"method and setting{', with early stopping of the worst trials' * tuning.prune}."
        )
        yield (
            f"Trials are ranked by {replace_underscores(tuning.metric).replace('final', 'last')} on a held-out tenth "
            f"of the training images{dataset}, using {format_count(tuning.class_orders, f'separate {unit}')}."
        )
        if any(search.finalists for search in searches):
            yield (
                "The initial values and up to two best trials are rescored on "
                f"{format_count(tuning.finalist_class_orders, f'more {unit}')}, and the best mean is selected."
            )
        if not is_complete:
            yield "The other methods are not tuned."
        if rows := self._join_rows(search.row for search in searches if search.warnings):
            yield f"For {rows}, a selected value lies at the boundary of its search range."

    def describe_evaluation(self) -> Iterator[str]:
        first = self._tests[0]
        metrics = [
            _METRIC_DEFINITIONS.get(test.metric, format_inline_name(Name(replace_underscores(test.metric))))
            for test in self._tests
        ]
        images = "test images" if first.evaluate_on == "test" else "validation images, not on the test images"
        yield f"We report {_join_items(metrics)}, on the {images}."
        if any(arm.total_bytes for arm in first.ranking):
            yield "Storage includes the weights and all stored data, and FLOPs are per image, after the final task."
        counts = sorted({arm.n for arm in first.ranking if arm.n})
        if counts and counts[-1] > 1:
            units = (f"{counts[0]} to " if len(counts) > 1 else "") + format_count(counts[-1], first.unit)
            seed_count = len(self._spec["seeds"])
            seeds = f", each averaged over {seed_count} seeds" * (first.unit != "seed" and seed_count > 1)
            yield f"Results are the mean and standard deviation over {units}{seeds}."
        has_domains = any(arm["scenario"].get("kind") == "domain" for arm in self._arms)
        if len(orders := self._spec["class_orders"]) == 1 and isinstance(orders[0], int) and not has_domains:
            yield f"The class order is the random permutation with seed {orders[0]}."

    def describe_tests(self) -> Iterator[str]:
        first = self._tests[0]
        pairs = [pair for test in self._tests for pair in test.pairs]
        if not any(pair.p_adj is not None for pair in pairs):
            yield from ["The repetitions do not suffice for a significance test."] * bool(pairs)
            return
        control = next((arm for arm in first.ranking if arm.row == first.reference), None)
        scope = f"all pairs of {'settings' if first.across else 'methods'}"
        if control:
            name = get_row_name(self._names, control.row, control.condition, first.across)
            scope = f"the comparisons with {format_inline_name(name)}"
        yield (
            f"Differences are assessed with two-sided {'anytime-valid ' * first.anytime_valid}$t$-tests, paired by "
            rf"{replace_underscores(first.unit)}, at $\alpha={first.alpha:g}$ with Bonferroni correction over {scope}, "
            f"separately for each {'setting and ' * (len(first.conditions) > 1)}metric."
        )
        if rule := self._spec.get("stopping"):
            yield (
                f"Repetitions were added until each compared pair either differed significantly in "
                f"{replace_underscores(rule['metric']).replace('final', 'last')} or was equivalent within "
                f"{100 * rule['margin']:g} percentage points, up to a maximum of {len(self._spec['class_orders'])}."
            )
            yield from ["Some pairs remain undecided."] * ("open_pairs" in self._note_kinds)
        elif first.extended:
            consequence = "the tests allow for" if first.anytime_valid else "may raise the rate of false positives"
            yield f"The study was extended after its first results, which {consequence}."
        if any(pair.outcome == "untested" for pair in pairs):
            yield "Some pairs could not be tested, and carry no mark."

    def describe_caveats(self) -> Iterator[str]:
        for dataset_hash, name in {arm["dataset_hash"]: arm["dataset"] for arm in self._arms}.items():
            dataset = DatasetInfo(**self._datasets[dataset_hash])
            yield from map(escape_latex, describe_benchmark_differences(self._spec.get("preset"), name, dataset))
        if find_grid_tuning_warning(self._arms, self._spec["evaluate_on"]):
            yield "Hyperparameter values are compared on the test images, so the best result is optimistic."
        if failed_count := self._tests[0].left_out.failed:
            yield f"We exclude {format_count(failed_count, 'failed run')}."
        yield from (text for kind, text in _CAVEATS.items() if kind in self._note_kinds)
