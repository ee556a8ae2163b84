"""Measurement of a run's storage and inference costs, and the exemplar budget that `memory.bytes` leaves."""

from collections.abc import Sequence

from cilcore.errors import UntrainableValues
from cilcore.learn.data.preprocessing import Preprocessing
from cilcore.learn.data.task_sequence import Task
from cilcore.learn.method.memory import truncate_memory
from cilcore.learn.method.state import MethodState
from cilcore.learn.method.task import TaskContext
from cilcore.learn.plugins import manifest
from cilcore.learn.runtime.flops import count_flops
from cilcore.learn.runtime.rng_streams import RNG_STREAM_EVALUATE
from cilcore.learn.training.frozen_features import FrozenFeatures, ModelCosts
from cilcore.spec import byte_budget, limits
from cilcore.spec.protocol import get_exemplars_per_class
from cilcore.spec.recipe import Memory


class CostMeter:
    """Measures a stage's model in its current state, including a frozen network whose features are cached."""

    def __init__(self, model_state: MethodState, preprocessing: Preprocessing) -> None:
        self._model_state = model_state
        self._preprocessing = preprocessing
        self._recipe = preprocessing.config.recipe
        self._dataset = preprocessing.dataset
        self._flops_by_task: dict[int, int] = {}

    @property
    def _frozen_costs(self) -> ModelCosts:
        preprocessing = self._preprocessing
        return preprocessing.measure_network() if isinstance(preprocessing, FrozenFeatures) else ModelCosts(0, 0, 0)

    def count_parameters(self) -> int:
        parameters = self._model_state.method.parameters()
        return self._frozen_costs.parameters + sum(parameter.numel() for parameter in parameters)

    def count_memory_bytes(self, task: TaskContext) -> int:
        """Return the size of what is stored after `task`, except the network and a corrector's state."""
        return self._count_exemplar_bytes(task) + _count_generator_bytes(task) + self._model_state.count_buffer_bytes()

    def count_total_bytes(self, task: TaskContext) -> int:
        """Return the size of what is stored after `task`, except a corrector's state."""
        return self._count_exemplar_bytes(task) + self._count_model_bytes(task)

    def _count_exemplar_bytes(self, task: TaskContext) -> int:
        exemplars = task.exemplars.samples
        logit_bytes = 0 if exemplars.logits is None else exemplars.logits.nbytes
        return exemplars.size * self._dataset.info.image_bytes + logit_bytes

    def _count_model_bytes(self, task: TaskContext) -> int:
        return self._frozen_costs.bytes + self._model_state.count_bytes() + _count_generator_bytes(task)

    def count_model_flops(self, task: TaskContext) -> int:
        """Return the FLOPs of the method's forward pass on one image. Cached features and branches count in full."""
        task_index = task.number if task.recipe.method else 0  # The plain method has the same layers in every task.
        if task_index not in self._flops_by_task:
            source = self._preprocessing.build_evaluation_source()
            image, _ = source.read(task.new_images.labels.new_zeros(1), task.rng(RNG_STREAM_EVALUATE))
            self._flops_by_task[task_index] = count_flops(self._model_state.method.eval(), image)
        return self._frozen_costs.flops + self._flops_by_task[task_index]

    def get_memory(self, task: TaskContext) -> Memory | None:
        """Return the spec's `memory`, with `bytes` replaced by the number of exemplars that fit beside the model.

        Raises:
            UntrainableValues: Too few exemplars fit.
        """
        recipe = task.recipe
        if recipe.max_bytes is None:
            return recipe.memory
        model_bytes = self._count_model_bytes(task)
        if (catalog := manifest.build_catalog()).get_entry("corrector", recipe.corrector).kept_values:
            image = task.make_image_set((task.new_images.samples + task.exemplars.samples).take(slice(1)))
            feature_count = task.outputs(image).features.shape[1]
            model_bytes += byte_budget.count_corrector_bytes(recipe, catalog, feature_count, len(task.mask))
        return Memory(total=self._count_fitting_exemplars(model_bytes, task))

    def enforce_budget(self, task: TaskContext) -> None:
        """Drop the lowest-ranked exemplars if the method's state has grown since their selection."""
        if task.recipe.max_bytes:
            exemplars_per_class = get_exemplars_per_class(self.get_memory(task), len(task.old) + len(task.new))
            task.exemplars = task.make_image_set(truncate_memory(task.exemplars.samples, exemplars_per_class))
            task.invalidate_output_cache()

    def validate_budget(self, tasks: Sequence[Task]) -> None:
        """Grow an untrained copy of the method, to fail before training if it will outgrow `memory.bytes`."""
        if self._recipe.max_bytes:
            state = MethodState(self._model_state.method.architecture, self._dataset.device)
            state.grow(tasks)
            self._count_fitting_exemplars(self._frozen_costs.bytes + state.count_bytes(), tasks[-1])

    def _count_fitting_exemplars(self, model_bytes: int, task: Task | TaskContext) -> int:
        recipe = self._recipe
        assert recipe.max_bytes is not None
        size = byte_budget.count_bytes_per_exemplar(recipe, manifest.build_catalog(), self._dataset.info)
        min_count = byte_budget.get_min_exemplars_per_class(recipe) * (len(task.old) + len(task.new))
        if (count := (recipe.max_bytes - model_bytes) // size) < min_count:
            message = byte_budget.describe_exceeded_budget(recipe, model_bytes, min_count * size, task.number)
            raise UntrainableValues(f"memory.bytes: {message}")
        return min(count, limits.MAX_INTEGER)


def _count_generator_bytes(task: TaskContext) -> int:
    return task.generators.count_bytes(range(task.old.start, task.new.stop))
