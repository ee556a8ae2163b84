"""Fitting and evaluation of a job's correctors, which share the same forward passes."""

import functools
import logging
import math
import time
from collections import defaultdict

import torch
from torch import Tensor

from cilcore.errors import CilError, UntrainableValues
from cilcore.learn.data.images import ImageSet
from cilcore.learn.data.views import Views, average_outputs
from cilcore.learn.method.memory import uses_augmented_images
from cilcore.learn.method.task import DivergenceError, TaskContext
from cilcore.learn.parts import Outputs, Predictor, Review
from cilcore.learn.plugins import registry
from cilcore.learn.runtime.device_errors import describe_error, is_device_error
from cilcore.learn.runtime.flops import count_flops
from cilcore.learn.runtime.rng_streams import RNG_STREAM_CORRECT, RNG_STREAM_EVALUATE
from cilcore.learn.training import model_parts, predictors
from cilcore.learn.training.branch_cache import BranchCache
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.learn.training.trainer import Trainer
from cilcore.results.metrics import TASK_AWARE_ACCURACY, TASK_METRICS
from cilcore.results.model_export import get_notes_prefix, get_temperature_key
from cilcore.results.model_file import add_prefix
from cilcore.results.records import ScoreDetails, ScoreSummary, TaskScore
from cilcore.scheduling.jobs import Job, JobStopped, TaskResult
from cilcore.spec.dataset_info import Label
from cilcore.spec.recipe import ComponentConfig, Prediction, Scenario, Scoring

log = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, job: Job, trainer: Trainer, notes: dict[str, dict[str, Tensor]] | None = None) -> None:
        """Start from `notes`, the correctors' state by scoring key, if earlier tasks will not be evaluated."""
        self._job = job
        self._trainer = trainer
        self._scorings = dict(job.scorings)
        self._notes = defaultdict(dict, notes or {})
        self._branch_cache = BranchCache()

    @torch.no_grad()
    def evaluate_task(self, task: TaskContext, checkpoint: Checkpoint, result: TaskResult, is_last: bool) -> None:
        """Add the task's scores to `result`. A corrector that fails is recorded in `result.errors` and disabled."""
        preprocessing = self._trainer.preprocessing
        task_sequence = self._trainer.task_sequence
        if is_last:
            checkpoint.extras |= model_parts.collect_export_tensors(self._trainer)

        @functools.cache
        def compute_outputs(prediction: Prediction | None) -> Outputs:
            images = ImageSet(
                preprocessing.build_evaluation_source(),
                task_sequence.get_evaluation_samples(task_sequence.tasks[task.number]),
            )
            if prediction:
                views = Views(prediction, images.source.shape).to(task.mask.device)
                view_outputs = (
                    task.outputs(images.with_view(view), purpose=RNG_STREAM_EVALUATE)
                    for view in views.list_transforms()
                )
                return Outputs(
                    *average_outputs((outputs.features, outputs.logits) for outputs in view_outputs), images.labels
                )
            if (method := self._trainer.model_state.method).branches() and not task.recipe.training.incremental.restart:
                rows_by_task = task_sequence.get_evaluation_rows(task_sequence.tasks[task.number])
                return self._branch_cache.compute_outputs(method, task, images, rows_by_task)
            return task.outputs(images, purpose=RNG_STREAM_EVALUATE)

        for key, scoring in list(self._scorings.items()):
            try:
                start_time = time.perf_counter()
                predict = self._fit_corrector(key, task, checkpoint)
                seconds = time.perf_counter() - start_time
                if is_last:
                    checkpoint.extras |= add_prefix(f"{key}.", predictor_tensors := predictors.to_tensors(predict))
                    checkpoint.extras |= add_prefix(
                        get_notes_prefix(key), model_parts.serialize_notes(self._notes[key], predictor_tensors)
                    )
                # For a task that is already scored, the corrector ran only to rebuild its state.
                if task.number > self._job.last_scored_tasks.get(key, -1):
                    outputs = compute_outputs(scoring.prediction).copy()
                    final_checkpoint = checkpoint if is_last else None
                    score = self._score_predictor(key, predict, task, outputs, seconds, final_checkpoint)
                    if message := describe_excess_bytes(score.facts, self._scorings[key], task.number):
                        result.errors[key] = message
                        del self._scorings[key]
                    else:
                        result.scores[key] = score
            except (Exception, SystemExit) as error:
                if isinstance(error, JobStopped | DivergenceError) or is_device_error(error):
                    raise
                kind = self._scorings.pop(key).corrector.kind
                reported_error = UntrainableValues(error) if isinstance(error, torch.linalg.LinAlgError) else error
                result.errors[key] = f"corrector {kind} failed in task {task.number}: {describe_error(reported_error)}"

    def _fit_corrector(self, key: str, task: TaskContext, checkpoint: Checkpoint) -> Predictor:
        corrector = self._scorings[key].corrector
        head = self._trainer.model_state.method.head
        augmented = uses_augmented_images("corrector", corrector)

        def get_exemplar_outputs() -> Outputs:
            if not len(task.exemplars):
                raise CilError("review.exemplars() has no exemplars; register the corrector with needs_exemplars=True")
            return task.get_exemplar_outputs(augmented).copy()

        # Copies prevent one corrector from modifying the inputs of another.
        review = Review(
            old=task.old,
            new=task.new,
            new_images=lambda: task.get_new_outputs(augmented).copy(),
            exemplars=get_exemplar_outputs,
            head_weight=head.weight.clone(),
            head_bias=head.bias.clone(),
            class_counts=checkpoint.extras["class_counts"].to(task.mask.device, copy=True),
            generator=task.rng(RNG_STREAM_CORRECT),
            notes=self._notes[key],
            earlier_counts=list(task.earlier_counts),
        )
        return registry.bind_options("corrector", corrector)(review)

    def _score_predictor(
        self,
        key: str,
        predict: Predictor,
        task: TaskContext,
        outputs: Outputs,
        correction_seconds: float,
        final_checkpoint: Checkpoint | None,
    ) -> TaskScore:
        task_sequence = self._trainer.task_sequence
        labels = outputs.labels
        scores = predict(outputs.features, outputs.logits)
        if scores.shape != outputs.logits.shape or not scores.amax(1).isfinite().all():
            error_type = UntrainableValues if scores.shape == outputs.logits.shape else CilError
            raise error_type(
                f"the predictor must return scores of shape {tuple(outputs.logits.shape)} with a finite maximum in "
                f"each row; its scores have shape {tuple(scores.shape)}"
            )
        predicted = scores.argmax(1)
        details = ScoreDetails(
            correction_seconds=correction_seconds, newest_task_share=compute_prediction_fraction(predicted, task.new)
        )
        if final_checkpoint:
            temperature = model_parts.fit_temperature(scores, labels, range(task.old.start, task.new.stop))
            final_checkpoint.extras[get_temperature_key(key)] = torch.tensor(temperature)
            details.confusion = compute_confusion_counts(
                predicted, labels, task_sequence.get_labels(range(scores.shape[1]))
            )
        rows_by_task = task_sequence.get_evaluation_rows(task_sequence.tasks[task.number])
        task_classes = [scored.new for scored in task_sequence.scored_tasks if scored.number <= task.number]
        summary = compute_accuracies(predicted, labels, rows_by_task)
        summary.top5_accuracy = compute_top5_accuracy(scores, labels)
        summary.corrector_bytes = count_tensor_bytes(self._notes[key])
        summary.total_bytes = self._trainer.costs.count_total_bytes(task) + summary.corrector_bytes
        for metric in _list_metrics(self._scorings[key], task_sequence.recipe.scenario):
            entry = registry.get_component("metric", metric).entry
            arguments = [task_classes] if entry.needs_tasks else []
            scored = Outputs(outputs.features, scores, labels)
            scored = scored if entry.part_of_engine else scored.copy()
            if (value := registry.bind_options("metric", metric)(scored, *arguments)) is not None:
                if not math.isfinite(value := float(value)):
                    raise CilError(f"metric {metric.kind} is {value}")
                summary.added_metrics[metric.kind] = value
        summary.inference_flops = self._count_inference_flops(key, predict, task, outputs)
        return TaskScore(facts=summary, details=details)

    def _count_inference_flops(self, key: str, predict: Predictor, task: TaskContext, outputs: Outputs) -> int | None:
        """Return the FLOPs for one image, or None if a plug-in cannot process a batch of one."""
        prediction = self._scorings[key].prediction
        view_count = max(1, prediction.noisy_copies) * (1 + prediction.mirror) if prediction else 1
        try:
            predictor_flops = count_flops(predict, outputs.features[:1], outputs.logits[:1])
            return view_count * self._trainer.costs.count_model_flops(task) + predictor_flops
        except (RuntimeError, IndexError, ValueError) as error:
            if is_device_error(error):
                raise
            log.warning("No inference_flops for task %d, since a batch of 1 image fails: %s", task.number, error)
            return None


def _list_metrics(scoring: Scoring, scenario: Scenario) -> list[ComponentConfig]:
    """Return those of `TASK_METRICS` that `scenario` defines, even if not requested, and the other requested ones."""
    kinds = () if scenario.kind == "domain" else TASK_METRICS if scenario.base == "keep" else (TASK_AWARE_ACCURACY,)
    other_metrics = [metric for metric in scoring.metrics if metric.kind not in TASK_METRICS]
    return [*(ComponentConfig(kind=kind) for kind in kinds), *other_metrics]


def describe_excess_bytes(summary: ScoreSummary, scoring: Scoring, task_index: int) -> str | None:
    """Return an error if a run without exemplars, or a corrector's undeclared state, exceeds `memory.bytes`."""
    if scoring.max_bytes is None or (summary.total_bytes or 0) <= scoring.max_bytes:
        return None
    cause = f"the run stores {summary.total_bytes:,} after task {task_index}"
    if summary.corrector_bytes:
        cause += f", of which {summary.corrector_bytes:,} are the state of corrector {scoring.corrector.kind}"
    return f"memory.bytes: is {scoring.max_bytes:,}, but {cause}; raise the budget"


def compute_accuracies(predicted: Tensor, labels: Tensor, rows_by_task: list[Tensor]) -> ScoreSummary:
    is_correct = predicted == labels
    correct_counts = torch.stack([is_correct[rows].sum() for rows in rows_by_task]).tolist()
    task_accuracies = [count / len(rows) for count, rows in zip(correct_counts, rows_by_task, strict=True)]
    return ScoreSummary(accuracy=int(is_correct.sum()) / len(labels), accuracy_per_task=task_accuracies)


def compute_top5_accuracy(scores: Tensor, labels: Tensor) -> float:
    """Break ties in favor of the lower class index, as `argmax` does."""
    top_classes = scores.argsort(dim=1, descending=True, stable=True)[:, :5]
    return int((top_classes == labels[:, None]).sum()) / len(labels)


def count_tensor_bytes(value: object) -> int:
    """Return the total size of the tensors and arrays in nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        return sum(map(count_tensor_bytes, value.values() if isinstance(value, dict) else value))
    return getattr(value, "nbytes", 0)


def compute_prediction_fraction(predicted: Tensor, classes: range) -> float:
    return int(((predicted >= classes.start) & (predicted < classes.stop)).sum()) / len(predicted)


def compute_confusion_counts(predicted: Tensor, labels: Tensor, names: list[Label]) -> list[tuple[Label, Label, int]]:
    cells, counts = (labels * len(names) + predicted).unique(return_counts=True)
    return [
        (names[cell // len(names)], names[cell % len(names)], count)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True)
    ]
