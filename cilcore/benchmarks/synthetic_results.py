"""Random results of realistic size, for timing reads of a large study without training it."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from sqlalchemy import update

from cilcore.jsontypes import Json
from cilcore.results.bundle import Provenance
from cilcore.results.records import (
    ScoreDetails,
    ScoreSummary,
    TaskDetails,
    TaskRecord,
    TaskScore,
    TaskSummary,
    compute_trajectory_costs,
)
from cilcore.spec import protocol
from cilcore.spec.dataset_info import DatasetInfo
from cilcore.spec.planning.planner import PlannedStage, make_plan
from cilcore.spec.scenario import ScenarioPlan
from cilcore.spec.study import Study
from cilcore.storage.sql.database import Database, insert_missing, iter_batches
from cilcore.storage.sql.experiments import lifecycle
from cilcore.storage.sql.queue import reconciliation
from cilcore.storage.sql.results.recording import build_record_row, build_score_row, compute_totals
from cilcore.storage.sql.tables import events, scores, stages, task_records, task_scores

SCORE_VARIANT_COUNT = 7  # Distinct score sets per arm. The arm's runs cycle through them.
TASKS_PER_TRANSACTION = 5_000
CONFUSED_CLASS_COUNT = 25  # Off-diagonal entries per row of the confusion matrix.


def insert_synthetic_results(database: Database, experiment_id: str) -> None:
    """Complete a submitted study that has no generator stages. Use it only on a disposable database."""
    with database.read() as connection:
        row = lifecycle.get_experiment(connection, experiment_id)
    provenance = Provenance.model_validate(row.provenance)
    plan = make_plan(Study.model_validate(row.spec), provenance.datasets, provenance.build_catalog(), row.salt)
    dataset = provenance.datasets[row.spec["dataset_hash"]]
    runs_per_batch = max(1, TASKS_PER_TRANSACTION // plan.stages[plan.runs[0].stage].checkpoints)
    records = {key: _generate_records(stage, dataset) for key, stage in plan.stages.items()}
    costs: dict[str, Json] = {}
    for batch in iter_batches(plan.runs, runs_per_batch):
        rows: dict[Any, list[Json]] = {task_records: [], scores: [], task_scores: [], events: []}
        for run in batch:
            stage = plan.stages[run.stage]
            for key in (*stage.parents, stage.key):
                if stage_records := list(records.pop(key, ())):
                    costs[key] = compute_trajectory_costs([record.facts for record in stage_records])
                for record in stage_records:
                    rows[task_records].append(build_record_row(key, record))
                    message = f"Task {record.facts.task} of stage {key[:8]}: loss 0.512 in 1.0 s."
                    rows[events].append({"stage_key": key, "at": row.created_at, "level": "info", "message": message})
            variant = (run.class_order + run.seed % 3) % SCORE_VARIANT_COUNT
            totals, score_rows = _generate_scores(run.arm, variant, stage.checkpoints, len(dataset.labels))
            rows[scores].append(totals | {"key": run.score, "stage_key": stage.key} | costs[stage.key])
            first_task = stage.setup.recipe.scenario.first_scored_task
            rows[task_scores] += [
                row | {"score_key": run.score, "task": task} for task, row in enumerate(score_rows, first_task)
            ]
        with database.write() as connection:
            for table, table_rows in rows.items():
                insert_missing(connection, table, table_rows)
    with database.write() as connection:
        reconciliation.complete_cached_runs(connection, experiment_id)
        update_stages = update(stages).where(stages.c.key.in_(reconciliation.select_stage_keys(experiment_id)))
        connection.execute(update_stages.values(status="done", images_done=stages.c.images))


@cache
def _generate_scores(arm: int, variant: int, task_count: int, class_count: int) -> tuple[Json, list[Json]]:
    """Return a `scores` row and its `task_scores` rows, without their keys."""
    rng = np.random.default_rng([arm, variant])
    mean_accuracy = 0.4 + 0.003 * arm + 0.015 * math.sin(variant)
    noise = rng.normal(0, 0.03, (task_count, task_count))
    accuracy_matrix = (mean_accuracy + noise + 0.4 * np.eye(task_count)).clip(0, 1).round(3).tolist()
    scores_by_task = [
        TaskScore(
            facts=ScoreSummary(accuracy=np.mean(row[: task + 1]), accuracy_per_task=row[: task + 1]),
            details=ScoreDetails(correction_seconds=rng.random(), newest_task_share=0.3),
        )
        for task, row in enumerate(accuracy_matrix)
    ]
    scores_by_task[-1].details.confusion = [
        (actual, predicted, 20 if predicted == actual else 1)
        for actual in range(class_count)
        for predicted in sorted({actual, *rng.integers(class_count, size=CONFUSED_CLASS_COUNT).tolist()})
    ]
    totals = compute_totals([score.facts for score in scores_by_task], {"memory_bytes": 0})
    return totals, [build_score_row("", 0, score) for score in scores_by_task]


def _generate_records(stage: PlannedStage, dataset: DatasetInfo) -> Iterator[TaskRecord]:
    recipe = stage.setup.recipe
    rng = np.random.default_rng(int(stage.key, 16))
    image_count = sum(dataset.train_counts)
    plan = ScenarioPlan(recipe.scenario, dataset, stage.order)
    labels = [dataset.labels[class_index] for class_index in plan.classes]
    tasks = plan.tasks
    is_base = stage.setup.kind == "base"
    first_task = 0 if is_base else recipe.scenario.first_scored_task
    epochs = (recipe.training.base if is_base else recipe.training.incremental).epochs
    for task, class_indices in enumerate(tasks[first_task : first_task + stage.checkpoints], first_task):
        class_count = class_indices.stop - tasks[first_task].start
        exemplars_per_class = 0 if is_base else protocol.get_exemplars_per_class(recipe.memory, class_count)
        exemplar_count = exemplars_per_class * class_count
        summary = TaskSummary(
            task=task,
            classes=labels[class_indices.start : class_indices.stop],
            exemplars=exemplar_count,
            memory_bytes=exemplar_count * math.prod(dataset.shape),
            pool_images=2_500 + exemplar_count,
            train_images=epochs * (2_500 + exemplar_count),
            train_seconds=rng.random(),
        )
        details = TaskDetails(
            loss=(2 / np.arange(1, epochs + 1) + 0.02 * rng.random(epochs)).tolist(),
            lr=[0.1] * epochs,
            chosen=rng.integers(image_count, size=(len(class_indices), exemplars_per_class)).tolist()
            if exemplars_per_class
            else [],
            head_norms=rng.random(class_indices.stop).tolist() if class_indices is tasks[-1] else None,
            machine={"device": "synthetic"},
        )
        yield TaskRecord(facts=summary, details=details)
