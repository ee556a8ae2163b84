"""A method whose loss depends on the task through each kind of state, for the tests of step reuse."""

REUSE_PLUGIN = """
    SETTINGS = {}

    @network("flatten")
    def build_network(shape):
        return nn.Flatten()

    @method("weighted", needs_teacher=True)
    class Weighted(Method):
        def __init__(self, architecture, *, state: str = "buffer", factor: float = 1.0):
            super().__init__(architecture)
            self.state = state
            self.factor = factor
            self.activation = nn.LeakyReLU()
            self.register_buffer("weight", torch.ones(()))

        def grow(self, task):
            weight = 1 / (1 + task.number)
            SETTINGS["weight"] = weight if self.state == "global" else 1
            if self.state == "buffer":
                self.weight.fill_(weight)
            elif self.state == "new buffer":
                self.weight = torch.tensor(weight)
            elif self.state == "attribute":
                self.factor = weight
            elif self.state == "library attribute":
                self.activation.negative_slope = weight

        def loss(self, batch):
            features, logits = self(batch.images)
            distance = (logits - batch.teacher(batch.images).logits).square().mean()
            batch.log_scalar("distance", distance)
            loss = batch.loss(features, self.activation(logits)) + 0.01 * distance
            return self.factor * self.weight * SETTINGS["weight"] * loss

        def before_optimizer_step(self, batch):
            self.head.bias.grad.mul_(0.5)
"""
CAPTURE_COUNTS = {"buffer": 1, "new buffer": 6, "attribute": 6, "library attribute": 6, "global": 6}
"""The number of graphs that two runs of three tasks capture, by the method's option `state`."""
