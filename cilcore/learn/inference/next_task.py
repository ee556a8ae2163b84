"""Train one more task from a model file, using the trainer and the evaluator of a study.

The file's exemplars and the new images form a temporary dataset whose labels are the class indices of the head.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cilcore.artifacts import ArtifactStore
from cilcore.errors import CilError
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import ImageSet, SampleIndex
from cilcore.learn.data.preprocessing import IDENTITY_NORMALIZATION
from cilcore.learn.data.task_sequence import SampleTable, Task, TaskSequence
from cilcore.learn.inference.class_expansion import expand_weights
from cilcore.learn.inference.classifier import build_tasks, get_network_config, select_precision
from cilcore.learn.inference.new_data import LabeledImages, ProgressCallback
from cilcore.learn.inference.requirements import get_backbone_weights, get_tensors
from cilcore.learn.method import memory
from cilcore.learn.method.outputs import MASKED
from cilcore.learn.method.task import TaskContext
from cilcore.learn.method.timm_weights import override_weights
from cilcore.learn.parts import resize_tensor
from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.learn.runtime.lock import DeviceLock
from cilcore.learn.runtime.seeds import Seeds
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.learn.training.evaluator import Evaluator
from cilcore.learn.training.model_parts import deserialize_notes
from cilcore.learn.training.trainer import Trainer
from cilcore.results.model_export import SAMPLE_ID_COUNT, build_model_file
from cilcore.results.model_file import (
    EXEMPLARS_PREFIX,
    NOTES_PREFIX,
    PREDICTOR_PREFIX,
    WEIGHTS_PREFIX,
    ModelCard,
    ModelFile,
    filter_by_prefix,
)
from cilcore.results.records import TaskDetails, TaskRecord, TaskSummary
from cilcore.scheduling.jobs import Job, StepCallback, TaskResult
from cilcore.spec import protocol
from cilcore.spec.dataset_info import MARGINS_FILE, DatasetInfo
from cilcore.spec.planning.stages import Stage, StageConfig
from cilcore.spec.scenario import TaskSize
from cilcore.spec.study import Compute

PLACEHOLDER_KEY = "0" * 32
"""Used as the dataset hash, the stage key and the corrector key, none of which is looked up."""
EXEMPLAR_IDS = f"{EXEMPLARS_PREFIX}sample_ids"


def train_next_task(
    file: ModelFile,
    card: ModelCard,
    images: LabeledImages,
    temp_directory: Path,
    device: torch.device,
    progress: ProgressCallback,
) -> ModelFile:
    """Train the last task of `card`, which is `file.card` plus that task, and return the resumable model."""
    assert file.card.learning is not None
    dataset = _build_dataset(file, card.names, images, temp_directory, device)
    stage = _build_stage(card, device)
    task_sequence = _ContinuedTaskSequence(stage, dataset, build_tasks(card), file.card)
    first_id = int(file.arrays.get(SAMPLE_ID_COUNT, sum(file.card.learning.train_counts)))
    exemplar_ids = file.arrays.get(EXEMPLAR_IDS, np.arange(file.card.exemplars))
    sample_ids = np.concatenate([exemplar_ids, first_id + np.arange(len(images.rows))])
    task_sequence.sample_ids = torch.from_numpy(sample_ids).to(device)
    training = stage.setup.recipe.training
    sample_count = sum(dataset.info.train_counts)
    processed_count = 0
    steps_per_epoch = protocol.count_steps_per_epoch(training, sample_count)
    total_count = training.incremental.epochs * steps_per_epoch * training.batch_size

    def on_step(count: int) -> None:
        nonlocal processed_count
        processed_count += count
        progress("Learning", min(processed_count, total_count), max(1, total_count))

    def run_training() -> None:
        with override_weights(get_backbone_weights(file)):
            checkpoints.append(_train_task(file, stage, dataset, task_sequence, slot, on_step).to_bytes())

    checkpoints = list[bytes]()
    slot = ExecutionSlot(device, DeviceLock())
    if device.type == "cuda":
        slot.run(1, run_training)
    else:  # On a CPU, a slot would start a thread that KeyboardInterrupt cannot stop.
        run_training()
    new_file = build_model_file(card, checkpoints[0], PLACEHOLDER_KEY, dataset.artifacts, lambda: dataset.directory)
    new_file.arrays[SAMPLE_ID_COUNT] = np.array(first_id + len(images.rows))
    if EXEMPLAR_IDS in new_file.arrays:
        new_file.arrays[EXEMPLAR_IDS] = sample_ids[new_file.arrays[EXEMPLAR_IDS]]
    return new_file


class _ContinuedTaskSequence(TaskSequence):
    sample_ids: torch.Tensor
    """The `Batch.sample_ids` value of each row of the temporary dataset."""

    def __init__(self, stage: Stage, dataset: DeviceDataset, tasks: list[Task], old_card: ModelCard) -> None:
        assert old_card.learning is not None
        self._stage = stage
        self._dataset = dataset
        self.recipe = stage.setup.recipe
        self.tasks = tasks
        self.scored_tasks = tasks[self.recipe.scenario.first_scored_task :]
        self.classes = self._head_rows = list(range(tasks[-1].new.stop))
        self._training = SampleTable(dataset.get_class_indices("test")[0], self.classes, dataset.get_domains("train"))
        all_rows = np.arange(len(self._training.indices))
        self._training_rows = [all_rows[self._training.find_rows(task.new.start, task.new.stop)] for task in tasks]
        if self.recipe.scenario.kind == "domain":  # The new images of all classes are the next domain.
            self._training_rows[-1] = all_rows[self._training.indices >= old_card.exemplars]
        self._old_class_sizes = old_card.learning.train_counts
        sizes = (*self._old_class_sizes, *dataset.info.train_counts[len(self._old_class_sizes) :])
        self.task_sizes = [TaskSize(range(len(sizes)), sizes, sum(sizes))]

    def get_seeds(self, task: Task) -> Seeds:
        domain = [task.number] if self.recipe.scenario.kind == "domain" else []
        return Seeds(self._stage.seed, self.classes[: task.new.stop] + domain, self._dataset.device)

    def get_domain_name(self, task: Task) -> None:
        return None

    def count_earlier_samples(self, task_index: int) -> list[int]:
        return self._old_class_sizes[: self.tasks[task_index].new.start]

    def list_training_indices(self) -> np.ndarray:
        return self._training.indices

    def count_training_images(self) -> int:
        return 0  # Disables compilation, which costs more than it saves in one task.


class _ContinuedTrainer(Trainer):
    task_sequence: _ContinuedTaskSequence

    def make_context(self, task: Task, previous: Checkpoint | None) -> TaskContext:
        context = super().make_context(task, previous)
        source = replace(context.new_images.source, sample_ids=self.task_sequence.sample_ids)
        context.new_images = ImageSet(source, context.new_images.samples)
        context.training_images = context.new_images
        context.exemplars = ImageSet(source, context.exemplars.samples)
        if not len(context.new_images):  # There are no exemplars to select and no logits to record.
            context.selection = {"chosen": []}
            context.training_logits = context.mask[:0]
        return context


def _build_stage(card: ModelCard, device: torch.device) -> Stage:
    """Build the stage without noise, which only simulates real data, or normalization, which the file stores."""
    assert card.learning is not None
    recipe = card.learning.recipe
    training = recipe.training.model_copy(update={"normalize": IDENTITY_NORMALIZATION})
    changes = {"network": get_network_config(card), "training": training, "noise": None, "label_noise": 0.0}
    compute = Compute.model_validate(
        {"device": device.type, "precision": select_precision(device, card), "compile": False}
    )
    config = StageConfig(
        kind="trajectory",
        dataset_hash=PLACEHOLDER_KEY,
        shape=card.shape,
        evaluate_on="test",
        compute=compute,
        recipe=recipe.model_copy(update=changes),
        requires=card.learning.requires,
    )
    return Stage(key=PLACEHOLDER_KEY, setup=config, order=list(range(len(card.labels))), seed=card.learning.seed)


def _build_dataset(
    file: ModelFile, class_names: list[str], images: LabeledImages, temp_directory: Path, device: torch.device
) -> DeviceDataset:
    """Write a dataset of the exemplars followed by `images`. It has no test images, and an old class may be empty."""
    directory = temp_directory / "datasets" / PLACEHOLDER_KEY
    exemplars = filter_by_prefix(EXEMPLARS_PREFIX, file.arrays)
    exemplar_count = file.card.exemplars
    class_count = len(class_names)
    directory.mkdir(parents=True)
    labels = np.concatenate([exemplars.get("labels", images.classes[:0]), images.classes])
    for name, file_name in (("pixels", "train_images.npy"), ("margins", MARGINS_FILE)):
        if (source := getattr(images, name)) is not None:
            target = np.lib.format.open_memmap(directory / file_name, "w+", np.uint8, (len(labels), *source.shape[1:]))
            target[:exemplar_count] = exemplars.get(name, 0)
            for index, row in enumerate(images.rows, exemplar_count):
                target[index] = source[row]
            target.flush()
    np.save(directory / "train_classes.npy", labels)
    np.save(directory / "test_classes.npy", labels[:0])
    info = DatasetInfo.model_construct(
        hash=PLACEHOLDER_KEY,
        shape=file.card.shape,
        margin=file.card.margin,
        labels=list(range(class_count)),
        class_names=class_names,
        train_counts=np.bincount(labels, minlength=class_count).tolist(),
        test_counts=[0] * class_count,
    )
    return DeviceDataset(directory, ArtifactStore(str(temp_directory)), device, info)


def _train_task(
    file: ModelFile,
    stage: Stage,
    dataset: DeviceDataset,
    task_sequence: TaskSequence,
    slot: ExecutionSlot,
    on_step: StepCallback,
) -> Checkpoint:
    trainer = _ContinuedTrainer(stage, dataset, slot, on_step, task_sequence)
    device = slot.device
    recipe = stage.setup.recipe
    file_tensors = get_tensors("", file)
    trainer.preprocessing.scale = file_tensors["scale"].to(device)
    trainer.preprocessing.shift = file_tensors["shift"].to(device)
    task = task_sequence.tasks[-1]
    previous_checkpoint = _build_last_checkpoint(file, trainer)

    def count_exemplars_per_class(context: TaskContext) -> int:
        return protocol.get_exemplars_per_class(context.get_memory(), len(task.old) + len(task.new))

    train_classes = torch.from_numpy(np.load(dataset.directory / "train_classes.npy")).to(device)
    rows = torch.arange(file.card.exemplars, len(train_classes), device=device)
    first_new_class = 0 if recipe.scenario.kind == "domain" else task.new.start
    old_class_samples = SampleIndex(rows, train_classes[rows]).take(train_classes[rows] < first_new_class)
    if old_class_samples.size:
        trainer.restore_checkpoint(previous_checkpoint)
        last_context = trainer.make_context(task_sequence.tasks[-2], previous_checkpoint)
        exemplars_per_class = count_exemplars_per_class(last_context)
        previous_checkpoint.memory = _merge_exemplars(last_context, old_class_samples, exemplars_per_class)

    context, state = trainer.train_task(task, previous_checkpoint, from_base=False)
    if old_class_samples.size:
        state.memory = memory.truncate_memory(state.memory, count_exemplars_per_class(context))
        context.exemplars = context.make_image_set(state.memory)
        context.new_images = context.make_image_set(context.new_images.samples + old_class_samples)
        context.invalidate_output_cache()

    notes = deserialize_notes(get_tensors(NOTES_PREFIX, file, device), get_tensors(PREDICTOR_PREFIX, file, device))
    job = Job(
        stage, attempt="", scorings={PLACEHOLDER_KEY: recipe.scoring}, last_scored_tasks={PLACEHOLDER_KEY: task.number}
    )
    result = TaskResult(state.record, True)
    Evaluator(job, trainer, {PLACEHOLDER_KEY: notes}).evaluate_task(context, state, result, is_last=True)
    if result.errors:
        raise CilError(result.errors[PLACEHOLDER_KEY])
    return state


def _build_last_checkpoint(file: ModelFile, trainer: Trainer) -> Checkpoint:
    """Return the checkpoint that a study of all the classes would have written after the model's last task."""
    model_state = trainer.model_state
    tasks = trainer.task_sequence.tasks[:-1]
    model_state.grow(tasks)
    exemplars = get_tensors(EXEMPLARS_PREFIX, file, model_state.mask.device)
    labels = exemplars.get("labels", model_state.mask[:0].long())
    logits = exemplars.get("logits")
    if logits is not None:
        logits = resize_tensor(logits.new_full((len(logits), len(model_state.mask)), MASKED), logits)
    summary = TaskSummary(task=tasks[-1].number, classes=[], pool_images=0, train_images=0, train_seconds=0)
    return Checkpoint(
        expand_weights(get_tensors(WEIGHTS_PREFIX, file), len(file.card.labels), model_state),
        SampleIndex(torch.arange(len(labels), device=labels.device), labels, logits),
        TaskRecord(facts=summary, details=TaskDetails(loss=[], lr=[], machine={})),
    )


def _merge_exemplars(
    last_context: TaskContext, old_class_samples: SampleIndex, exemplars_per_class: int
) -> SampleIndex:
    """Return the exemplars plus `old_class_samples`, so that the task replays all of them.

    Within each class, the samples that the selector chooses from the union come first, and are retained after the task.
    """
    selector = last_context.recipe.selector
    stored = last_context.exemplars.samples
    if stored.logits is not None:
        images = last_context.make_image_set(old_class_samples).without_augmentation()
        old_class_samples = old_class_samples._replace(logits=last_context.outputs(images).logits)
    samples = stored + old_class_samples
    rank = torch.arange(samples.size, device=samples.labels.device)
    for class_index in old_class_samples.labels.unique().tolist() if exemplars_per_class else ():
        images = last_context.make_image_set(samples.take(rows := (samples.labels == class_index).nonzero()[:, 0]))
        outputs = last_context.outputs(
            images if memory.uses_augmented_images("selector", selector) else images.without_augmentation()
        )
        rng = last_context.rng(f"select {class_index}")
        classes = range(class_index, class_index + 1)
        (selected_indices,) = memory.select_exemplar_rows(selector, outputs, classes, exemplars_per_class, rng)
        rank[rows[selected_indices]] = torch.arange(-len(selected_indices), 0, device=rank.device)
    samples = samples.take(rank.argsort(stable=True))
    return samples.take(samples.labels.argsort(stable=True))
