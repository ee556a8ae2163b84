"""Zero-shot CLIP as a continual learner (Continual-CLIP; Thengane et al., 2022)."""

from cilcore.learn.parts import Architecture, ClipMethod, Phase, PromptTemplate, TaskContext, method


@method(
    "zero_shot_clip",
    needs_text_encoder=True,
    needs_class_names=True,
    refuses_restart=True,
    requires={"rebalance == None": "the head consists of text embeddings, which are not trained"},
    passes="0",
    overrides={"selector": "none", "training": {"base": {"epochs": 0}, "incremental": {"epochs": 0}}},
    search={"method.template": ["a bad photo of a {}.", "a good photo of a {}.", "a photo of a {}.", "{}"]},
)
class ZeroShotClip(ClipMethod):
    """Zero-shot CLIP: no training; each task adds a prompt per class, and the most similar prompt is the prediction."""

    def __init__(self, architecture: Architecture, *, template: PromptTemplate = "a bad photo of a {}.") -> None:
        super().__init__(architecture, template)

    def phases(self, task: TaskContext) -> list[Phase]:
        return []
