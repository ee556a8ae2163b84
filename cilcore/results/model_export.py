"""Build a model file from a run's last checkpoint, without torch."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from cilcore.artifacts import ArtifactStore
from cilcore.errors import Conflict
from cilcore.results.arrays import load_checksummed_arrays
from cilcore.results.bundle import Provenance
from cilcore.results.image_digests import TRAIN_DIGESTS
from cilcore.results.model_file import (
    BACKBONE_PREFIX,
    EXEMPLARS_PREFIX,
    EXTRAS_PREFIX,
    NOTES_PREFIX,
    PREDICTOR_PREFIX,
    WEIGHTS_PREFIX,
    Accuracy,
    LearningConfig,
    LearningStep,
    ModelCard,
    ModelFile,
    add_prefix,
    filter_by_prefix,
)
from cilcore.spec.catalog import Role, get_components
from cilcore.spec.dataset_info import MARGINS_FILE
from cilcore.spec.planning.keys import compute_digest
from cilcore.spec.planning.stages import build_trajectory_recipe
from cilcore.spec.recipe import CLASS_SPLIT_FIELDS, ComponentConfig, Recipe, Scenario
from cilcore.spec.scenario import ScenarioPlan, resolve_order
from cilcore.spec.study import Study
from cilcore.upgrades.checkpoints import LEGACY_STATEFUL_CORRECTORS

BACKBONES_DIRECTORY = "backbones"
RETRAIN_HINT = "train it again with `keep: final` and --fresh"
MISSING_DATASET_MESSAGE = "the run's dataset, which has its exemplars, is not stored here; add it or run on it again"
SAMPLE_ID_COUNT = "sample_id_count"
"""The name of the array with the first `Batch.sample_ids` value that no training image of a model has had."""
TRAIN_COUNTS = "train_counts"
"""The name of the array with each class's training image count, which is stored for a scenario plug-in."""


def build_model_card(
    study: Study, provenance: Provenance, arm: int, class_order: int, seed: int, accuracy: float
) -> ModelCard:
    """Return the card of a run with final `accuracy`. `arm` and `class_order` are indices into the study's lists."""
    arm_spec = study.arms[arm]
    catalog = provenance.build_catalog()
    scoring_fields = {"corrector": arm_spec.corrector, "prediction": arm_spec.prediction}
    recipe = build_trajectory_recipe(arm_spec, catalog).model_copy(update=scoring_fields)
    dataset = provenance.datasets[arm_spec.dataset_hash]
    order = resolve_order(study.class_orders[class_order], dataset, arm_spec.scenario)
    plan = ScenarioPlan(arm_spec.scenario, dataset, order, study.evaluate_on)
    learned = plan.classes
    rows = plan.list_head_classes()
    first_scored_class = plan.tasks[recipe.scenario.first_scored_task].start
    counts = np.reshape(plan.image_counts, (-1, len(learned))).sum(0).tolist()
    # The caller supplies a model's further images, so it needs no scenario plug-in and no limits on them.
    scenario = Scenario(
        kind="domain" if plan.domains else "class",
        **{field: getattr(recipe.scenario, field) for field in (*CLASS_SPLIT_FIELDS, "base", "clean_base", "tasks")},
    )
    recipe = recipe.model_copy(update={"scenario": scenario})
    step = LearningStep(
        source=arm_spec.dataset,
        cilcore=provenance.cilcore,
        added=[
            str((dataset.class_names or dataset.labels)[class_index]) for class_index in learned[first_scored_class:]
        ],
        images=sum(counts),
        new=Accuracy(images=plan.count_evaluation_images(), after=accuracy),
    )
    components: dict[Role, ComponentConfig | None] = {
        "network": recipe.network,
        "corrector": recipe.corrector,
        "method": recipe.method,
        "head": None if recipe.head in ("linear", "cosine") else ComponentConfig.from_value(recipe.head),
    }
    tags = sorted(
        {
            catalog.get_entry(*part).tag
            for part in get_components(recipe).values()
            if part[0] not in ("generator", "metric", "scenario")
        }
    )
    return ModelCard(
        experiment=study.name,
        arm=arm_spec.name,
        accuracy=accuracy,
        network=recipe.network,
        head=recipe.head,
        method=recipe.method,
        corrector=recipe.corrector,
        prediction=recipe.prediction,
        requires=[catalog.get_entry(role, component).tag for role, component in components.items() if component],
        precision=study.get_arm_compute(arm_spec).precision,
        shape=dataset.shape,
        margin=dataset.margin,
        bits=dataset.bits,
        labels=[dataset.labels[row] for row in rows],
        class_names=dataset.class_names and [dataset.class_names[row] for row in rows],
        tasks=[(min(first_scored_class, task.start), task.start, task.stop) for task in plan.tasks],
        steps=[step],
        learning=LearningConfig(
            recipe=recipe, requires=tags, seed=seed, train_counts=counts, obstacle=find_learning_obstacle(recipe)
        ),
    )


def find_learning_obstacle(recipe: Recipe) -> str | None:
    if recipe.replay.uses_generators:
        return "its method replays from generators, which a model file cannot hold"
    if recipe.training.incremental.restart and recipe.scenario.base == "pretrain":
        return "its method restarts each task from the pretrained base, which a model file cannot hold"
    return None


def build_model_file(
    card: ModelCard,
    last_checkpoint: bytes | None,
    score_key: str,
    artifacts: ArtifactStore,
    get_dataset_directory: Callable[[], Path | None] | None = None,
) -> ModelFile:
    """Build the model file of a run.

    Args:
        card: The result of `build_model_card`. It is not modified.
        last_checkpoint: The content of the run's last checkpoint, or None if it is missing.
        score_key: Selects the corrector's state in the checkpoint.
        artifacts: The store that holds pretrained backbones.
        get_dataset_directory: If given, the model is made resumable, with exemplars read from this directory.

    Raises:
        Conflict: The weights or the corrector's state are missing or damaged, or the model cannot be made resumable.
    """
    if last_checkpoint is None:
        raise Conflict(f"the run's last weights are not stored; {RETRAIN_HINT}")
    if not (checkpoint_arrays := load_checksummed_arrays(last_checkpoint)):
        raise Conflict(f"the run's last weights are damaged; {RETRAIN_HINT}")

    card = card.model_copy(deep=True)
    extras = filter_by_prefix(EXTRAS_PREFIX, checkpoint_arrays)
    if not (predictor := filter_by_prefix(f"{score_key}.", extras)):
        raise Conflict(
            f"its corrector's state was not kept: it must return a partial of a top-level function; {RETRAIN_HINT}"
        )
    arrays = add_prefix(WEIGHTS_PREFIX, filter_by_prefix(WEIGHTS_PREFIX, checkpoint_arrays)) | add_prefix(
        PREDICTOR_PREFIX, predictor
    )
    arrays |= {name: extras[name] for name in ("scale", "shift", "mask")}
    card.temperature = float(extras.get(get_temperature_key(score_key), card.temperature))

    if (sha256 := extras.get("backbone")) is not None:
        card.backbone = sha256.tobytes().hex()
        content = artifacts.read(get_backbone_path(card.network, card.backbone))
        arrays |= add_prefix(BACKBONE_PREFIX, load_checksummed_arrays(content))  # If empty, `cil model` downloads them.

    assert card.learning is not None
    if TRAIN_COUNTS in extras:
        card.learning.train_counts = extras[TRAIN_COUNTS].tolist()
        card.steps[0].images = sum(card.learning.train_counts)
    notes = filter_by_prefix(get_notes_prefix(score_key), extras)
    is_plugin = any(tag.startswith("corrector:") and "+" in tag for tag in card.requires)
    if not notes and (is_plugin or card.corrector.kind in LEGACY_STATEFUL_CORRECTORS):
        reason = "release 0.2.0 or earlier trained it, or they are not all tensors"
        card.learning.obstacle = f"its corrector's notes were not kept, since {reason}; {RETRAIN_HINT}"
    if get_dataset_directory and card.learning.obstacle:
        raise Conflict(f"the model cannot go on learning: {card.learning.obstacle}")
    if get_dataset_directory and len(
        indices := (memory := filter_by_prefix("memory.", checkpoint_arrays)).pop("indices")
    ):
        if (directory := get_dataset_directory()) is None:
            raise Conflict(MISSING_DATASET_MESSAGE)
        arrays |= add_prefix(
            EXEMPLARS_PREFIX, memory | {"pixels": np.load(directory / "train_images.npy", mmap_mode="r")[indices]}
        )
        if card.margin:
            arrays[f"{EXEMPLARS_PREFIX}margins"] = np.load(directory / MARGINS_FILE, mmap_mode="r")[indices]
        arrays[f"{EXEMPLARS_PREFIX}sample_ids"] = indices
        card.exemplars = len(indices)
    if not card.get_resume_obstacle():
        arrays |= add_prefix(NOTES_PREFIX, notes)
        # Checkpoints of release 0.3.0 and earlier lack them.
        arrays |= {name: extras[name] for name in (TRAIN_DIGESTS, SAMPLE_ID_COUNT) if name in extras}
    return ModelFile(card, arrays)


def get_notes_prefix(score_key: str) -> str:
    """Return the prefix of a corrector's notes among a checkpoint's extras."""
    return f"notes/{score_key}/"


def get_temperature_key(score_key: str) -> str:
    return f"temperature/{score_key}"


def get_backbone_path(network: ComponentConfig, sha256: str) -> str:
    return f"{get_backbone_prefix(network)}{sha256}.safetensors"


def get_backbone_prefix(network: ComponentConfig) -> str:
    """Return the path prefix of a backbone that all runs share. Position embeddings make it depend on `size`."""
    return f"{BACKBONES_DIRECTORY}/{compute_digest(network.options['name'], network.options.get('size'))}-"
