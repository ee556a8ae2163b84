"""Training of a generator stage, in segments that each produce a checkpoint."""

import base64
import math
import time
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.images import ImageSet, SampleIndex
from cilcore.learn.data.preprocessing import Preprocessing
from cilcore.learn.generative.adam import BufferedAdam
from cilcore.learn.generative.gan import LATENT_SIZE, Gan, ImageGenerator
from cilcore.learn.method.task import DivergenceError
from cilcore.learn.runtime import graphs
from cilcore.learn.runtime.execution_slot import ExecutionSlot
from cilcore.learn.runtime.rng_streams import (
    RNG_STREAM_GAN_DROPOUT,
    RNG_STREAM_GAN_INHERIT,
    RNG_STREAM_GAN_PREVIEW,
    RNG_STREAM_GAN_SEGMENT,
    RNG_STREAM_INITIALIZE,
)
from cilcore.learn.runtime.seeds import Seeds
from cilcore.learn.training.checkpoint import Checkpoint
from cilcore.results.model_file import filter_by_prefix
from cilcore.results.records import TaskDetails, TaskRecord, TaskSummary
from cilcore.scheduling.jobs import StepCallback
from cilcore.spec.planning.stages import Stage
from cilcore.spec.recipe import ComponentConfig
from cilcore.upgrades.checkpoints import upgrade_generator_weights

SEGMENT_ITERATIONS = 1000
INHERITED_IMAGES = 5000  # From each earlier generator, in deep generative replay.
SAMPLE_BYTES = 100_000
MAX_SAMPLES = 32


def _get_generator_config(stage: Stage) -> ComponentConfig:
    assert stage.setup.recipe.generator is not None
    return stage.setup.recipe.generator


def get_generator_classes(stage: Stage) -> tuple[int, ...]:
    assert isinstance(stage.order, list)
    return tuple(stage.order)


def load_generator(stage: Stage, checkpoint: Checkpoint, device: torch.device) -> ImageGenerator:
    generator = Gan.from_config(
        _get_generator_config(stage), stage.setup.shape, len(get_generator_classes(stage)), seed=0
    ).generator
    generator.load_state_dict(filter_by_prefix("gan.generator.", upgrade_generator_weights(checkpoint.weights)))
    return generator.to(device)


class GanTrainer(nn.Module):
    def __init__(
        self,
        stage: Stage,
        dataset: DeviceDataset,
        slot: ExecutionSlot,
        on_step: StepCallback,
        earlier_generators: list[ImageGenerator],
    ) -> None:
        super().__init__()
        self._options = _get_generator_config(stage).options
        self._on_step = on_step
        self._shape = stage.setup.shape
        self._classes = get_generator_classes(stage)
        device = dataset.device
        self._labels = [dataset.info.labels[class_index] for class_index in self._classes]
        self._seeds = Seeds(self._options["seed"], list(self._classes), device)
        self._environment = slot.describe_environment(stage.setup)
        self._is_bf16 = stage.setup.compute.precision == "bf16"
        images = self._build_training_set(stage, dataset, earlier_generators)
        self._source = images.source
        self._train_samples = images.samples
        self.segment_count = math.ceil(self._options["iterations"] / SEGMENT_ITERATIONS)

        self.gan = Gan.from_config(
            _get_generator_config(stage),
            self._shape,
            len(self._classes),
            self._seeds.derive_seed(RNG_STREAM_INITIALIZE),
        ).to(device)
        self.critic_adam = BufferedAdam(self.gan.critic, self.gan.settings.betas)
        self.generator_adam = BufferedAdam(self.gan.generator, self.gan.settings.betas)
        critic_steps = self._options["critic_steps"]
        batch_size = self._options["batch_size"]
        height, width, channels = self._shape
        self._real = torch.zeros(critic_steps * batch_size, height, width, channels, device=device).permute(0, 3, 1, 2)
        count = (critic_steps + self.gan.settings.generator_batch_factor) * batch_size
        self._noise = torch.zeros(count, LATENT_SIZE, device=device)
        self._interpolation_weights = torch.zeros(critic_steps * batch_size, 1, 1, 1, device=device)
        self._batch_labels = torch.zeros(count, dtype=torch.long, device=device)
        self._lr = torch.zeros((), device=device)
        self._distance_sum = torch.zeros((), device=device)

        initial_state = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        self._dropout_rng = torch.Generator(device)
        with slot.lock.acquire_exclusive() if device.type == "cuda" else nullcontext():
            self._step = graphs.capture_graph(self._run_iteration, self._dropout_rng)
        self.load_state_dict(initial_state)

    def _build_training_set(
        self, stage: Stage, dataset: DeviceDataset, earlier_generators: list[ImageGenerator]
    ) -> ImageSet:
        indices_by_class = [
            torch.from_numpy(dataset.get_class_indices(stage.setup.evaluate_on)[0][class_index])
            for class_index in self._classes
        ]
        labels = torch.arange(len(indices_by_class)).repeat_interleave(torch.tensor(list(map(len, indices_by_class))))
        real = SampleIndex(torch.cat(indices_by_class).to(dataset.device), labels.to(dataset.device))
        source = Preprocessing(dataset, stage.setup).build_training_source(task=1)
        source = replace(source, scale=torch.tensor(1 / 127.5, device=dataset.device), shift=-1.0, dtype=torch.float32)
        if not earlier_generators:
            return ImageSet(source, real)
        inherited = torch.cat(
            [
                generator.sample_images(0, INHERITED_IMAGES, self._seeds.make_generator(RNG_STREAM_GAN_INHERIT))
                for generator in earlier_generators
            ]
        )
        return ImageSet(source, real).with_generated(inherited, real.labels.new_zeros(len(inherited)))

    def _run_iteration(self) -> None:
        gan = self.gan
        batch_size = self._options["batch_size"]
        critic_steps = self._options["critic_steps"]
        for start in range(0, critic_steps * batch_size, batch_size):
            rows = slice(start, start + batch_size)
            with self._make_autocast():
                with torch.no_grad():
                    fake = gan.generator(self._noise[rows], self._batch_labels[rows]).float()
                loss, distance = gan.compute_critic_loss(
                    self._real[rows], fake, self._batch_labels[rows], self._interpolation_weights[rows]
                )
            self.critic_adam.apply_gradient_step(loss, self._lr)
        self._distance_sum += distance.detach()
        with self._make_autocast():
            loss = gan.compute_generator_loss(
                self._noise[critic_steps * batch_size :], self._batch_labels[critic_steps * batch_size :]
            )
        self.generator_adam.apply_gradient_step(loss, self._lr)

    def _make_autocast(self) -> torch.autocast:
        return torch.autocast(self._lr.device.type, torch.bfloat16, self._is_bf16, cache_enabled=False)

    def train_segment(self, segment: int) -> Checkpoint:
        iteration_count = self._options["iterations"]
        settings = self.gan.settings
        start_time = time.perf_counter()
        iterations = range(segment * SEGMENT_ITERATIONS, min(iteration_count, (segment + 1) * SEGMENT_ITERATIONS))
        rng = self._seeds.make_generator(f"{RNG_STREAM_GAN_SEGMENT} {segment}")
        self._dropout_rng.manual_seed(self._seeds.derive_seed(f"{RNG_STREAM_GAN_DROPOUT} {segment}"))
        self.train()
        self._distance_sum.zero_()
        for iteration in iterations:
            self._lr.fill_(settings.lr * (1 - settings.decays * iteration / iteration_count))
            batch_samples = self._train_samples.take(
                torch.randint(self._train_samples.size, self._batch_labels.shape, generator=rng, device=rng.device)
            )
            self._real.copy_(self._source.read(batch_samples.indices[: len(self._real)], rng)[0])
            self._batch_labels.copy_(batch_samples.labels)
            self._noise.normal_(generator=rng)
            self._interpolation_weights.uniform_(generator=rng)
            self._step()
            self._on_step(len(self._real))
        if not math.isfinite(distance := self._distance_sum.item() / len(iterations)):
            raise DivergenceError(
                "the generator's loss is", f"by iteration {iterations.stop}", f"generator.lr is {settings.lr:g}"
            )
        summary = TaskSummary(
            task=segment,
            classes=self._labels,
            pool_images=self._train_samples.size,
            train_images=len(iterations) * len(self._real),
            train_seconds=time.perf_counter() - start_time,
        )
        details = TaskDetails(loss=[distance], lr=[float(self._lr)], machine=self._environment)
        weights = self.state_dict()
        if segment == self.segment_count - 1:
            weights = {name: tensor for name, tensor in weights.items() if name.startswith("gan.generator.")}
            details.samples = self._encode_preview_images()
        return Checkpoint(
            weights, self._train_samples.take(self._batch_labels[:0]), TaskRecord(facts=summary, details=details)
        )

    def _encode_preview_images(self) -> str:
        count = max(1, min(MAX_SAMPLES, SAMPLE_BYTES // math.prod(self._shape)) // len(self._classes))
        rng = self._seeds.make_generator(RNG_STREAM_GAN_PREVIEW)
        pixels = torch.cat([self.gan.generator.sample_images(index, count, rng) for index in range(len(self._classes))])
        return base64.b64encode(pixels.cpu().numpy().tobytes()).decode()
