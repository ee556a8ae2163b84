"""Execution of one job: for each task, load its checkpoint or train it, then evaluate every corrector.

Resuming, replacing a corrupt checkpoint and evaluating a newly added corrector all use this code path.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from cilcore.data.sample_names import find_train_indices
from cilcore.data.shot_list_checks import check_shot_list
from cilcore.errors import InvalidInput
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.generative.gan import ImageGenerator
from cilcore.learn.generative.trained import TrainedGenerators
from cilcore.learn.method.timm_weights import TimmModel
from cilcore.learn.runtime.cancellation import enable_cancellation
from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.learn.training.evaluator import Evaluator
from cilcore.learn.training.gan_trainer import GanTrainer, get_generator_classes, load_generator
from cilcore.learn.training.trainer import Trainer
from cilcore.scheduling.jobs import Job, JobStopped, JobStore, ParentStage, TaskResult
from cilcore.spec import protocol
from cilcore.upgrades.checkpoints import upgrade_generator_weights


def run_job(job: Job, job_store: JobStore, dataset: DeviceDataset, slot: ExecutionSlot) -> None:
    """Train and evaluate the stage of `job`, recording each task's result as it completes.

    Args:
        job: The claimed job. The caller completes, releases or fails it.
        job_store: The source of checkpoints and the destination of results.
        dataset: The stage's dataset, on the slot's device.
        slot: The execution slot whose `run` is executing this call.

    Raises:
        JobStopped: If `job.stop` is set.
        CilError: If the stage fails for a reason that a retry would repeat, or a `DownloadError`.
    """
    slot.on_features = job.record_features
    runner = _JobRunner(job, job_store, dataset, slot)
    with enable_cancellation(runner.on_step), runner.download_pretrained_weights():
        train_by_kind = {
            "base": runner.train_base,
            "generator": runner.train_generator,
            "trajectory": runner.train_trajectory,
        }
        train_by_kind[job.stage.setup.kind]()


def _is_successor(stored: Checkpoint, previous: Checkpoint | None, has_trained: bool) -> bool:
    """Return whether `stored` was trained from `previous`. Retraining a task on a GPU may give different weights."""
    if previous is None:
        return True
    return not has_trained if stored.predecessor is None else stored.predecessor == previous.digest


class _JobRunner:
    def __init__(self, job: Job, job_store: JobStore, dataset: DeviceDataset, slot: ExecutionSlot) -> None:
        self._job = job
        self._job_store = job_store
        self._dataset = dataset
        self._slot = slot
        self._generator_parents = [parent for parent in job.parents if parent.stage.setup.kind == "generator"]
        self._retrained: dict[str, bytes] = {}

    def on_step(self, image_count: int) -> None:
        self._job.images_trained += image_count
        if self._job.stop_event.is_set():
            raise JobStopped
        self._slot.lock.yield_to_writer()

    def download_pretrained_weights(self) -> AbstractContextManager[None]:
        """Download the weights before building the network, which holds the device lock and the global RNG lock."""
        config = self._job.stage.setup
        model = TimmModel.from_network(config.recipe.network) if config.kind != "generator" else None
        return model.download_and_pin(partial(self.on_step, 0)) if model else nullcontext()

    def _load_checkpoint(self, path: str | None) -> Checkpoint | None:
        return Checkpoint.from_bytes(self._job_store.read_checkpoint(path), self._dataset.device) if path else None

    def _require_valid_shot_list(self) -> None:
        """Submission cannot check the entries for a built-in dataset that no worker has decoded yet."""
        for child in (children := self._job.shot_list_children):
            scenario = child.setup.recipe.scenario
            with nullcontext() if child is children[-1] else suppress(InvalidInput):
                indices = find_train_indices(self._dataset.directory, scenario.shot_list or [])
                check_shot_list(scenario, self._dataset.info, [child.order], indices)
                return

    def train_base(self) -> None:
        if stored := self._load_checkpoint(self._job.checkpoints.get(0)):
            self._job.images_loaded += stored.record.facts.train_images
            return
        self._require_valid_shot_list()
        self.on_step(0)
        checkpoint = Trainer(self._job.stage, self._dataset, self._slot, self.on_step).train_base()
        self._job_store.record_task(
            self._job, TaskResult(checkpoint.record, trained=True, checkpoint=checkpoint.to_bytes())
        )

    def train_trajectory(self) -> None:
        job = self._job
        recipe = self._job.stage.setup.recipe
        base = next(parent for parent in job.parents if parent.stage.setup.kind == "base")
        trainer = Trainer(job.stage, self._dataset, self._slot, self.on_step)
        loaders = {
            get_generator_classes(parent.stage): partial(self._load_parent_generator, parent)
            for parent in self._generator_parents
        }
        trainer.generators = TrainedGenerators(trainer.task_sequence.classes, dict(loaders))
        if recipe.training.incremental.restart and recipe.scenario.base == "pretrain":
            trainer.pretrained = self._get_parent_checkpoint(base)
        evaluator = Evaluator(job, trainer)
        has_trained = False
        checkpoint: Checkpoint | None = None
        for task in trainer.task_sequence.scored_tasks:
            self.on_step(0)
            stored = self._load_checkpoint(job.checkpoints.get(task.number))
            is_last = task == trainer.task_sequence.tasks[-1]
            if stored and _is_successor(stored, checkpoint, has_trained):
                trainer.restore_checkpoint(checkpoint := stored)
                context = trainer.make_context(task, stored)
                result = TaskResult(stored.record, trained=False)
                is_trained_here = task.number or protocol.is_first_task_in_trajectory(recipe)
                job.images_loaded += stored.record.facts.train_images if is_trained_here else 0
            else:
                context, checkpoint = trainer.train_task(
                    task, checkpoint or self._get_parent_checkpoint(base), from_base=checkpoint is None
                )
                result = TaskResult(checkpoint.record, trained=True)
                has_trained = True
            differs_from_stored = stored is not None and stored is not checkpoint and stored.digest != checkpoint.digest
            if stored and not differs_from_stored:
                checkpoint.extras = stored.extras | checkpoint.extras
            evaluator.evaluate_task(context, checkpoint, result, is_last)
            # The last checkpoint also stores each corrector's predictor, for export. A stored one with different
            # weights is not overwritten, because it is the model of the finished runs.
            has_changes = result.trained or (is_last and result.scores)
            if has_changes and not (is_last and differs_from_stored):
                result.checkpoint = checkpoint.to_bytes()
            if result.checkpoint or result.scores or result.errors:
                self._job_store.record_task(job, result)

    def train_generator(self) -> None:
        job = self._job
        trainer = GanTrainer(
            job.stage, self._dataset, self._slot, self.on_step, self._load_inherited_generators(self._generator_parents)
        )
        stored = self._load_checkpoint(job.checkpoints[max(job.checkpoints)] if job.checkpoints else None)
        completed_count = stored.record.facts.task + 1 if stored else 0
        if stored and completed_count < trainer.segment_count:
            trainer.load_state_dict(upgrade_generator_weights(stored.weights))
            job.images_loaded += completed_count * stored.record.facts.train_images
        for segment in range(completed_count, trainer.segment_count):
            checkpoint = trainer.train_segment(segment)
            self._job_store.record_task(
                job, TaskResult(checkpoint.record, trained=True, checkpoint=checkpoint.to_bytes())
            )

    def _load_inherited_generators(self, parents: list[ParentStage]) -> list[ImageGenerator]:
        return [self._load_parent_generator(parent) for parent in sorted(parents, key=lambda parent: parent.stage.key)]

    def _load_parent_generator(self, parent: ParentStage) -> ImageGenerator:
        return load_generator(parent.stage, self._get_parent_checkpoint(parent), self._dataset.device)

    def _get_parent_checkpoint(self, parent: ParentStage) -> Checkpoint:
        """Load a parent's checkpoint. If it is missing or corrupt, retrain the parent and replace the stored file."""
        key = parent.stage.key
        if key not in self._retrained:
            if stored := self._load_checkpoint(parent.checkpoint):
                return stored
            self._retrained[key] = self._train_parent(parent).to_bytes()
            if parent.checkpoint:
                self._job_store.replace_checkpoint(self._job, parent.checkpoint, self._retrained[key])
        checkpoint = Checkpoint.from_bytes(self._retrained[key], self._dataset.device)
        assert checkpoint is not None
        return checkpoint

    def _train_parent(self, parent: ParentStage) -> Checkpoint:
        arguments = parent.stage, self._dataset, self._slot, lambda _: self.on_step(0)
        if parent.stage.setup.kind == "base":
            return Trainer(*arguments).train_base()
        gan = GanTrainer(
            *arguments,
            self._load_inherited_generators([p for p in self._generator_parents if p.stage.key in parent.parents]),
        )
        for segment in range(gan.segment_count):
            checkpoint = gan.train_segment(segment)
        return checkpoint
