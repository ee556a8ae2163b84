"""Per-task orchestration of a stage: the method's hooks, replay, exemplar selection and rebalancing."""

from functools import partial

import torch

from cilcore.errors import CilError, UntrainableValues
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import ImageSet
from cilcore.learn.data.preprocessing import Preprocessing
from cilcore.learn.data.task_sequence import Task, TaskSequence
from cilcore.learn.generative.trained import TrainedGenerators
from cilcore.learn.method.cosine_head import CosineHead
from cilcore.learn.method.phase import Phase
from cilcore.learn.method.rebalancing import apply_rebalancing
from cilcore.learn.method.replay import build_training_set
from cilcore.learn.method.task import TaskContext
from cilcore.learn.plugins import manifest, registry
from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.learn.runtime.module_snapshot import ModuleSnapshot
from cilcore.learn.runtime.rng_streams import (
    RNG_STREAM_GENERATED_OUTPUTS,
    RNG_STREAM_GENERATED_TEST_SET,
    RNG_STREAM_GROW,
    RNG_STREAM_INITIALIZE,
)
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.learn.training.costs import CostMeter
from cilcore.learn.training.frozen_features import FrozenFeatures
from cilcore.learn.training.loop import TrainingHistory, train_phase
from cilcore.learn.training.model_state import ModelState
from cilcore.learn.training.step import overrides_hook
from cilcore.results.records import TaskDetails, TaskRecord, TaskSummary
from cilcore.scheduling.jobs import StepCallback
from cilcore.spec import protocol
from cilcore.spec.fields import suggest_name
from cilcore.spec.planning.stages import Stage

GENERATED_TEST_IMAGES_PER_CLASS = 100


class Trainer:
    def __init__(
        self,
        stage: Stage,
        dataset: DeviceDataset,
        slot: ExecutionSlot,
        on_step: StepCallback,
        task_sequence: TaskSequence | None = None,
    ) -> None:
        self.config = stage.setup
        self.recipe = stage.setup.recipe
        self._on_step = on_step
        self._slot = slot
        self.task_sequence = task_sequence or TaskSequence(stage, dataset)
        self._masks_unseen = manifest.build_catalog().is_unseen_masked(self.recipe)
        nonempty_classes = [
            class_index for class_index in self.task_sequence.classes if dataset.info.train_counts[class_index]
        ]
        is_frozen = self.recipe.network.is_frozen
        self.preprocessing = (
            FrozenFeatures(dataset, self.config, nonempty_classes, slot, on_step)
            if is_frozen
            else Preprocessing(dataset, self.config)
        )
        source = self.preprocessing.build_training_source(task=0)
        class_count = len(dataset.info.labels)
        self.model_state = ModelState.from_stage(
            self.config, source, class_count, self.task_sequence.count_training_images(), slot
        )
        self.costs = CostMeter(self.model_state, self.preprocessing)
        self._environment = slot.describe_environment(self.config)
        self._loaded_checkpoint: Checkpoint | None = None
        self.generators = TrainedGenerators([], {})
        self.pretrained: Checkpoint | None = None
        """The checkpoint that `training.incremental.restart` restores before each task."""

    def make_context(self, task: Task, previous: Checkpoint | None) -> TaskContext:
        """Set the model's class masks for `task`, and return its context with the exemplars of `previous`."""
        self.model_state.set_task(task, self._masks_unseen)
        new = ImageSet(self.preprocessing.build_training_source(task.number), self.task_sequence.get_new_samples(task))
        return TaskContext(
            number=task.number,
            old=task.old,
            new=task.new,
            new_images=new,
            exemplars=ImageSet(new.source, previous.memory) if previous else new.take(slice(0)),
            training_images=new,
            recipe=self.recipe,
            mask=self.model_state.mask,
            seeds=self.task_sequence.get_seeds(task),
            method=self.model_state.method,
            generators=self.generators,
            replay_class_size=protocol.get_replay_class_size(self.recipe, self.task_sequence.task_sizes),
            domain=self.task_sequence.get_domain_name(task),
            earlier_counts=self.task_sequence.count_earlier_samples(task.number),
            _task=task,
            _get_memory=self.costs.get_memory,
        )

    def restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint is not self._loaded_checkpoint:
            task_index = checkpoint.record.facts.task
            if task_index and self.recipe.training.incremental.restart:
                self._initialize_weights(self.task_sequence.tasks[task_index])  # `grow` ran on restarted weights.
            self._call_grow_hooks(task_index)
            self.model_state.load_weights(checkpoint.weights)
            self._loaded_checkpoint = checkpoint

    def train_base(self) -> Checkpoint:
        first_task = self.task_sequence.tasks[0]
        self._initialize_weights(first_task)
        self._call_grow_hooks(0)
        task = self.make_context(first_task, None)
        history = self._train_phases(task)
        if history.image_count:  # Finite weights can still overflow.
            task.outputs(task.new_images.take(slice(self.recipe.training.batch_size)))
        checkpoint = self._create_checkpoint(task, history, None)
        if task.training_logits is not None:  # Each trajectory selects its own exemplars of the base's classes.
            checkpoint.extras["training_logits"] = task.training_logits
        return checkpoint

    def train_task(self, task: Task, previous: Checkpoint, from_base: bool) -> tuple[TaskContext, Checkpoint]:
        """Train one task of a trajectory from `previous`, the checkpoint of the preceding task or of the base stage."""
        if from_base:
            self.costs.validate_budget(self.task_sequence.tasks)
        method = self.recipe.method if from_base else None
        shares_base = method and registry.get_component("method", method).entry.skips_first_task
        repeats_base = method and not shares_base and protocol.is_first_task_in_trajectory(self.recipe)
        if shares_base or repeats_base:
            self._initialize_weights(self.task_sequence.tasks[0])  # A shared base lacks the method's modules.
        if repeats_base:  # The base stage has already run the hooks of task 0, which must not take effect twice.
            self._call_grow_hooks(0)
        else:
            self.restore_checkpoint(previous)
        if from_base and task.number:
            self._finish_task(self.make_context(self.task_sequence.tasks[0], None))
            self.model_state.validate_checkpoint_coverage()
        context = self.make_context(task, previous)
        self._loaded_checkpoint = None
        if task.number or protocol.is_first_task_in_trajectory(self.recipe):
            history = self._train_phases(context)
            environment = None
        else:
            summary = previous.record.facts
            details = previous.record.details
            history = TrainingHistory(details.loss, details.lr, summary.train_images, summary.train_seconds)
            history.scalars = [
                dict(zip(details.epoch_scalars, means, strict=True))
                for means in zip(*details.epoch_scalars.values(), strict=True)
            ]
            history.trainable_count = summary.trainable_parameters
            context.scalars |= details.task_scalars
            environment = details.machine
            if (logits := previous.extras.get("training_logits")) is not None:
                context.training_logits = logits.to(context.mask.device)
            context.select_exemplars()
        self._finish_task(context)
        self.costs.enforce_budget(context)
        checkpoint = self._create_checkpoint(context, history, previous)
        checkpoint.record.details.machine = environment or checkpoint.record.details.machine
        return context, checkpoint

    def _train_phases(self, task: TaskContext) -> TrainingHistory:
        history = TrainingHistory()
        run_phase = partial(self._train_phase, task, history)
        task.training_images = build_training_set(task)
        with apply_rebalancing(task, run_phase):
            self.model_state.update_teacher()
            self._prepare_network(task)
            self.model_state.method.begin_task(task)
            for phase in self.model_state.method.phases(task) or ():
                run_phase(phase)
            task.invalidate_output_cache()
            task.select_exemplars()
        self._validate_nonzero_loss(task, history)
        if unoptimized := sorted(history.parameters_with_gradients - history.optimized_parameters):
            raise CilError(
                f"{unoptimized[0]} is trainable but in no optimizer; add it to Phase.parameters or freeze it"
            )
        parameters = self.model_state.method.named_parameters()
        history.trainable_count = sum(p.numel() for name, p in parameters if name in history.parameters_with_gradients)
        return history

    def _validate_nonzero_loss(self, task: TaskContext, history: TrainingHistory) -> None:
        """Detect a plug-in loss that is a softmax over a single class, which submission cannot detect."""
        has_plugin = any("+" in tag for tag in self.config.requires if tag.startswith(("method:", "loss:")))
        if has_plugin and task.old and history.loss[:1] == [0] and len(task.training_images.labels.unique()) == 1:
            message = f"task {task.number} has 1 class and a loss of exactly 0, so nothing trains"
            raise UntrainableValues(f"scenario.increment: {message}; use 2 or more classes, or replay old ones")

    def _prepare_network(self, task: TaskContext) -> None:
        """Restart the network if the spec requires it, grow it, and initialize the head rows of added classes."""
        added_classes = task.new if task.number else range(0)
        if self.recipe.training.incremental.restart:
            self._initialize_weights(self.task_sequence.tasks[task.number])
            added_classes = range(task.old.start, task.new.stop) if self.pretrained else range(0)
            if self.pretrained:
                self.restore_checkpoint(self.pretrained)
        self._call_grow_hooks(task.number)
        self.model_state.validate_checkpoint_coverage()
        task.method = self.model_state.method
        task.invalidate_output_cache()
        if added_classes:
            self.model_state.method.initialize_class_weights(task, added_classes)
            task.invalidate_output_cache()

    def _initialize_weights(self, task: Task) -> None:
        self.model_state.initialize_weights(self.task_sequence.get_seeds(task).derive_seed(RNG_STREAM_INITIALIZE))
        self._loaded_checkpoint = None

    def _call_grow_hooks(self, task_index: int) -> None:
        method = self.model_state.method
        tasks = self.task_sequence.tasks[: task_index + 1]
        seeds = [self.task_sequence.get_seeds(task).derive_seed(RNG_STREAM_GROW) for task in tasks]
        snapshot = ModuleSnapshot(method)
        self.model_state.grow(tasks, seeds)
        if not snapshot.has_same_structure(ModuleSnapshot(method)):
            self._slot.evict_value(self.model_state)  # A later stage would have to rebuild the method anyway.

    def _train_phase(self, task: TaskContext, history: TrainingHistory, phase: Phase) -> None:
        method = self.model_state.method
        module_names = [name for name, _ in (*method.named_modules(), *method.named_parameters()) if name]
        # A shared base may lack a module that the method adds.
        if self.config.kind != "base" and (unknown := min(phase.lr_factors.keys() - set(module_names), default=None)):
            hint = suggest_name(unknown, (name for name in module_names if name.count(".") <= unknown.count(".")))
            raise UntrainableValues(f"training.lr_factors: the network has no module {unknown!r}; {hint}")
        initial_rows = method.head.weight.detach().clone()
        task.last_phase = phase
        train_phase(self.model_state, task, phase, history, self._on_step)
        if isinstance(head := method.head, CosineHead):
            # Frozen rows get no gradient, but weight decay would still shrink them towards zero.
            head.weight.data.copy_(torch.where(head.settled, initial_rows, head.weight.data))

    def _finish_task(self, task: TaskContext) -> None:
        if overrides_hook(method := self.model_state.method.eval(), "end_task"):
            method.end_task(task)
            task.invalidate_output_cache()

    def _create_checkpoint(
        self, task: TaskContext, history: TrainingHistory, previous: Checkpoint | None
    ) -> Checkpoint:
        self.model_state.validate_checkpoint_coverage()
        counts = torch.bincount(task.training_images.labels, minlength=len(task.mask)).float()
        record = TaskRecord(facts=self._build_summary(task, history), details=self._build_details(task, history))
        self._loaded_checkpoint = Checkpoint(
            self.model_state.get_checkpoint_tensors(), task.exemplars.samples, record, {"class_counts": counts}
        )
        self._loaded_checkpoint.predecessor = previous.digest if previous else None
        return self._loaded_checkpoint

    def _build_summary(self, task: TaskContext, history: TrainingHistory) -> TaskSummary:
        return TaskSummary(
            task=task.number,
            classes=self.task_sequence.get_labels(task.new),
            class_names=self.task_sequence.get_class_names(task.new),
            domain=task.domain,
            exemplars=len(task.exemplars),
            memory_bytes=self.costs.count_memory_bytes(task),
            parameters=self.costs.count_parameters(),
            trainable_parameters=history.trainable_count,
            pool_images=len(task.training_images),
            train_images=history.image_count,
            train_seconds=history.seconds,
        )

    def _build_details(self, task: TaskContext, history: TrainingHistory) -> TaskDetails:
        environment = self._environment | {"compiled": bool(self.model_state.step and self.model_state.step.compiled)}
        details = TaskDetails(
            loss=history.loss,
            lr=history.lr,
            epoch_scalars=history.get_epoch_scalars(),
            task_scalars=task.scalars,
            machine=environment,
            **task.selection,
        )
        details.recurring_classes = self.task_sequence.get_labels(task.selection.get("recurring_classes", ()))
        if self.config.kind != "base" and task.number == self.task_sequence.tasks[-1].number:
            details.head_norms = self.model_state.method.head.weight[: task.new.stop].double().norm(dim=1).tolist()
        if self.recipe.replay.has_labeled_generators and (
            class_indices := self.generators.filter_generated_classes(task.new)
        ):
            pixels, labels = self.generators.sample_images(
                dict.fromkeys(class_indices, GENERATED_TEST_IMAGES_PER_CLASS), task.rng(RNG_STREAM_GENERATED_TEST_SET)
            )
            generated = task.new_images.take(slice(0)).with_generated(pixels, labels)
            predicted = task.outputs(generated, purpose=RNG_STREAM_GENERATED_OUTPUTS).logits.argmax(1)
            details.generated_accuracy = (predicted == labels).double().mean().item()
        return details
