"""The recipe: every field that an arm may override."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from cilcore.spec import limits
from cilcore.spec.composed_methods import load_composed_methods
from cilcore.spec.fields import Count, Flag, Index, Real, Section, omit_from_key_if

Proportion = Annotated[Real, Field(ge=0, le=1)]


def _expand_shorthand(value: Any) -> Any:
    if isinstance(value, list):
        raise ValueError("takes one value; to compare several, put the list under `grid:`")
    return {"kind": value} if isinstance(value, str) else value


class ComponentConfig(BaseModel):
    """A registered component with its options: `herding`, or `{kind: bic_an, hidden: 64}`."""

    model_config = ConfigDict(extra="allow", frozen=True)

    kind: str = ""

    @classmethod
    def from_value(cls, value: str | dict[str, Any] | Self) -> Self:
        return cls.model_validate(_expand_shorthand(value))

    @property
    def options(self) -> dict[str, Any]:
        return self.model_extra or {}

    @property
    def is_frozen(self) -> bool:
        """Whether this is a pretrained backbone whose features are cached, so that only the head trains."""
        return self.kind in ("timm", "clip") and self.options.get("frozen", self.kind == "clip") is True

    @model_serializer
    def _serialize_compactly(self) -> str | dict[str, Any]:
        return {"kind": self.kind, **self.options} if self.options else self.kind


Component = Annotated[ComponentConfig, BeforeValidator(_expand_shorthand, json_schema_input_type=ComponentConfig | str)]


def _compact_component(value: Any) -> Any:
    component = ComponentConfig.from_value(value)
    return component if component.options else component.kind


Head = Annotated[str | ComponentConfig, BeforeValidator(_compact_component)]
"""A head's kind or, if it has options, its config."""


class ComponentSection(Section):
    """A component whose role has fields that apply to every kind. The other fields are the kind's options."""

    model_config = ConfigDict(extra="allow")

    @property
    def component(self) -> ComponentConfig:
        return ComponentConfig(kind=dict(self)["kind"], **self.model_extra or {})


class Imbalance(Section):
    ratio: Annotated[Real, Field(gt=0, le=1)] = 0.01
    """Size of the smallest class relative to the largest. The sizes between them decay exponentially."""
    order: Literal["ordered", "shuffled"] = "shuffled"
    """`ordered`: sizes decrease along the class order. `shuffled`: along the labels, which the order permutes."""


ShotList = Annotated[list[Index | Annotated[str, Field(max_length=1000)]], Field(min_length=1)]


class Scenario(ComponentSection):
    kind: Annotated[str, omit_from_key_if("class")] = "class"
    """`class`: each task adds classes. `domain`: each task is one domain of all classes. Or a plug-in's name."""
    base_classes: Index | None = None
    """Number of classes in task 0. Default, or 0 as in "B0": `increment`."""
    increment: Count | Annotated[list[Index], Field(min_length=1)] = 10
    """Number of classes in each later task (the last may be smaller), or a list with one count per task."""
    base: Literal["keep", "pretrain"] = "keep"
    """`keep`: task 0 is an ordinary task. `pretrain`: its classes are never stored and never scored."""
    clean_base: Flag = False
    """Whether task 0 trains without noise."""
    tasks: Count | None = None
    """Stop after this many scored tasks. Default: use all classes or domains."""
    shots: Annotated[Count | None, omit_from_key_if(None)] = None
    """Maximum number of training images of each class in each task after task 0. Default: all."""
    shot_list: Annotated[ShotList | None, omit_from_key_if(None)] = None
    """The images that are the `shots`, by row number or path in the dataset's source. Default: drawn at random."""
    imbalance: Annotated[Imbalance | None, omit_from_key_if(None)] = None
    """Makes the training set long-tailed. The evaluation images do not change."""
    label_order: Annotated[Literal["natural", "text"], omit_from_key_if("natural")] = "natural"
    """How labels are sorted before a numbered class order permutes them. `text` puts "10" before "2"."""

    @model_serializer(mode="wrap")
    def _omit_unused_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = CLASS_SPLIT_FIELDS if self.kind == "domain" else ()
        return {field: value for field, value in serialize(self).items() if field not in unused}

    @property
    def first_task_size(self) -> int:
        """The number of classes in task 0, unless the tasks are domains."""
        return self.base_classes or (self.increment[0] if isinstance(self.increment, list) else self.increment)

    @property
    def first_scored_task(self) -> int:
        return 1 if self.base == "pretrain" else 0

    @property
    def adds_classes(self) -> bool:
        """Whether every task has new classes."""
        return self.kind != "domain" and not (isinstance(self.increment, list) and 0 in self.increment)


CLASS_SPLIT_FIELDS = ("base_classes", "increment")


class BasePhase(Section):
    epochs: Annotated[Index, Field(le=limits.MAX_EPOCHS)] = 70
    lr: Annotated[Real, Field(gt=0, le=1e30)] = 0.1
    schedule: Component = ComponentConfig(kind="cosine")
    weight_decay: Proportion = 5e-4
    warmup_epochs: Annotated[Index, Field(le=limits.MAX_EPOCHS), omit_from_key_if(0)] = 0
    """Number of first epochs, included in `epochs`, over which the learning rate rises linearly."""


class IncrementalPhase(BasePhase):
    divide_lr_by_task: Flag = False
    """Whether task t starts at `lr` / t. With `restart`, every task starts at the full rate."""
    restart: Flag = False
    """Whether each task starts from newly initialized weights or, with `base: pretrain`, from the base network."""


class Normalization(Section):
    mean: Annotated[list[Proportion], Field(min_length=1, max_length=3)] | Literal["per_pixel"]
    sd: Annotated[list[Annotated[Real, Field(ge=1e-3, le=1e3)]], Field(min_length=1, max_length=3)]


class Training(Section):
    batch_size: Annotated[Count, Field(ge=2, le=limits.MAX_BATCH_SIZE)] = 128
    last_batch: Literal["fill", "drop"] = "fill"
    """Whether an incomplete last batch is filled with images from the start of the epoch, or dropped."""
    augment: Component = ComponentConfig(kind="none")
    normalize: Normalization | None = None
    """Mean and SD per channel, for pixels in [0, 1]. Default: those of the dataset's training images."""
    optimizer: Annotated[Component, omit_from_key_if("sgd")] = ComponentConfig(kind="sgd")
    momentum: Annotated[Real, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or the decay of Adam's first moment."""
    lr_factors: Annotated[dict[str, Annotated[Real, Field(gt=0, le=1e6)]], omit_from_key_if({})] = {}
    """Learning rate multipliers by module name, as in `{body: 0.1}`."""
    max_grad_norm: Annotated[Annotated[Real, Field(gt=0, le=1e30)] | None, omit_from_key_if(None)] = None
    """Limit of the L2 norm of all gradients together, to which they are scaled before each step. Default: no limit."""
    mask_unseen: Flag = True
    """Whether the logits of unseen and unscored classes are masked, in training and in prediction."""
    base: BasePhase = BasePhase()
    incremental: IncrementalPhase = IncrementalPhase()


class Noise(Section):
    kind: Literal["gaussian", "salt_pepper", "speckle", "poisson", "blur"] = "gaussian"
    variance: Annotated[Real, Field(ge=0, le=100)] = 0.01
    """Variance of `gaussian` and `speckle` noise, for pixels in [0, 1]."""
    amount: Proportion = 0.05
    """Fraction of the pixel values that `salt_pepper` replaces."""
    sigma: Annotated[Real, Field(ge=0, le=100)] = 1.0
    """Standard deviation of `blur`, in pixels."""
    redraw: Flag | None = None
    """Whether noise is resampled at every use of an image (the default for `gaussian`), or sampled once per image."""
    share: Proportion = 1.0
    """Fraction of the images that get noise."""
    on_test: Flag = False
    """Whether the evaluation images get noise too."""
    seed: Index = 0
    """Seed of the noise that is sampled once per image. It is independent of the run's seed."""

    @property
    def is_noop(self) -> bool:
        strength = {"salt_pepper": self.amount, "blur": self.sigma, "poisson": 1}.get(self.kind, self.variance)
        return not (strength and self.share)

    def resolve_redraw(self, network: ComponentConfig) -> bool:
        """Return `redraw`, or its default for `network`. A frozen network's features are computed once."""
        return self.kind == "gaussian" and not network.is_frozen if self.redraw is None else self.redraw


class Memory(Section):
    per_class: Count | None = None
    total: Count | None = None
    bytes: Annotated[int, Field(strict=True, ge=1, le=2**53)] | None = None
    """Limit of the weights and everything stored, after every task. Exemplars fill what the model leaves."""

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if len(self._serialize_budget()) != 1:
            raise ValueError("give either per_class or total, never both, or else bytes alone")
        return self

    @model_serializer
    def _serialize_budget(self) -> dict[str, int]:
        return {field: value for field, value in self if value}


class Replay(ComponentSection):
    kind: str = "exemplars"
    """How old classes enter a task's training set: see docs/methods.md."""
    per_class: Annotated[Count, Field(le=100_000)] | None = None
    """Number of images to which each old class is oversampled or generated. Default: the size of the largest class."""
    balanced: Flag = False
    """Whether `mix` and `gens` build the new classes' images in the same way as the old classes'."""

    @property
    def uses_generators(self) -> bool:
        return self.kind in ("mix", "gens", "dgr")

    @property
    def has_labeled_generators(self) -> bool:
        """Whether a generated image's label is known without running the classifier."""
        return self.kind in ("mix", "gens")

    @property
    def fills_classes(self) -> bool:
        return self.kind == "reals" or self.uses_generators


class Rebalance(ComponentSection):
    kind: str | None = None
    """A bias correction after each task, which carries over into later tasks. Default: the method's."""
    hold_out: Annotated[Real, Field(gt=0, lt=1)] = 0.1
    """Fraction of each old class's exemplars that is held out to fit `bic`."""
    epochs: Annotated[Count, Field(le=limits.MAX_EPOCHS)] = 30
    """Number of epochs of `finetune`, which trains on the exemplars of all classes."""
    lr_factor: Annotated[Real, Field(gt=0, le=1)] = 0.1
    """Learning rate multiplier of `finetune`."""


FLAT_SECTIONS: dict[str, type[Section]] = {
    "scenario": Scenario,
    "noise": Noise,
    "replay": Replay,
    "rebalance": Rebalance,
}
"""Unlike a component's options, their fields apply to every kind."""


class Prediction(Section):
    """Test-time augmentation: features and logits are averaged over views of an image before the corrector runs."""

    noisy_copies: Annotated[Index, Field(le=limits.MAX_NOISY_COPIES)] = 0
    """Number of copies with Gaussian noise that replace the image."""
    variance: Annotated[Real, Field(ge=0, le=100)] | None = None
    """Noise variance of the copies. Default: that of the training noise, if the evaluation images are clean."""
    mirror: Flag = False
    """Whether the mirror image of each view is added."""


class Scoring(Section):
    """The fields of a recipe that affect evaluation only, not training."""

    corrector: Component
    metrics: list[Component] = []
    prediction: Prediction | None = None
    max_bytes: int | None = Field(None, exclude_if=lambda max_bytes: max_bytes is None)
    """A run fails if its `total_bytes` exceeds this limit."""


def _parse_optional_section(value: Any) -> Any:
    value = _expand_shorthand(value)
    return None if isinstance(value, dict) and value.get("kind") == "none" else value


class Recipe(Section):
    method: Annotated[Component | None, omit_from_key_if(None)] = None
    """A named method with its options. It supplies defaults, which fields at the same level override."""
    network: Component = ComponentConfig(kind="convnet")
    head: Head = "linear"
    scenario: Annotated[Scenario, BeforeValidator(_expand_shorthand, json_schema_input_type=Scenario | str)] = (
        Scenario()
    )
    training: Training = Training()
    noise: Annotated[
        Noise | None, BeforeValidator(_parse_optional_section, json_schema_input_type=Noise | str | None)
    ] = None
    label_noise: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    """Fraction of each class's training images that get another label of the same task."""
    memory: Memory | None = Memory(per_class=20)
    selector: Component = ComponentConfig(kind="none")
    replay: Annotated[Replay, BeforeValidator(_expand_shorthand, json_schema_input_type=Replay | str)] = Replay()
    generator: Component | None = ComponentConfig(kind="wgan_gp")
    loss: Component = ComponentConfig(kind="cross_entropy")
    rebalance: Annotated[
        Rebalance | None, BeforeValidator(_parse_optional_section, json_schema_input_type=Rebalance | str | None)
    ] = None
    corrector: Component = ComponentConfig(kind="none")
    metrics: Annotated[list[Component], Field(max_length=20), omit_from_key_if([])] = []
    """Metrics to compute in addition to the standard ones."""
    prediction: Annotated[Prediction | None, omit_from_key_if(None)] = None

    @property
    def max_bytes(self) -> int | None:
        return self.memory.bytes if self.memory else None

    @property
    def scoring(self) -> Scoring:
        return Scoring(**{field: getattr(self, field) for field in Scoring.model_fields})

    @property
    def method_class(self) -> ComponentConfig | None:
        """`method` if a class implements it. None for a composed method, which only sets other fields."""
        return self.method if self.method and self.method.kind not in load_composed_methods() else None

    def get_recipe_fields(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in Recipe.model_fields}
