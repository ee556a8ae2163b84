"""The baseline of `cil bench`: one replay run, trained as in FACIL and PyCIL.

It uses a DataLoader with PIL transforms and eager fp32, and evaluates and saves a checkpoint after each task. It
selects exemplars at random and has no corrector, so it does no more work than any arm that it is compared with.

In SPEC.json, `network` must be a mapping, and every field that this module reads must be explicit.

usage: python -m cilcore.learn.baselines.replay DATA.npz SPEC.json DEVICE LOADER_WORKERS
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from cilcore.learn.plugins import registry
from cilcore.learn.runtime.allocator import enable_memory_retention
from cilcore.spec.recipe import ComponentConfig

TO_TENSOR = [transforms.ToTensor(), transforms.Normalize((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))]
EXEMPLARS_PER_CLASS = 20


class PilImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: np.ndarray, labels: np.ndarray, transform_steps: list[Any]) -> None:
        self.images = images
        self.labels = labels
        self.transform = transforms.Compose(transform_steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def train_network(network: nn.Module, loader: DataLoader[Any], epochs: int, lr: float, device: str) -> dict[str, Any]:
    optimizer = torch.optim.SGD(network.parameters(), lr, momentum=0.9, weight_decay=5e-4)
    network.train()
    start_time = time.perf_counter()
    for _ in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(network(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
    return {"train_images": epochs * len(loader) * len(labels), "train_seconds": time.perf_counter() - start_time}


@torch.no_grad()
def compute_accuracy(network: nn.Module, loader: DataLoader[Any], device: str) -> float:
    network.eval()
    is_correct = [network(images.to(device)).argmax(1).cpu() == labels for images, labels in loader]
    return torch.cat(is_correct).float().mean().item()


def build_network(network: dict[str, Any], image_size: int, class_count: int) -> nn.Module:
    """Return a classifier. A timm model is built without cilcore's wrapper, so the loader must resize its input."""
    if network["kind"] == "timm":
        import timm

        return timm.create_model(network["name"], num_classes=class_count)
    backbone = registry.bind_options("network", ComponentConfig(**network))((image_size, image_size, 3))
    head = nn.Linear(backbone.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1], class_count)
    nn.init.kaiming_normal_(head.weight)
    return nn.Sequential(backbone, head)


def run_baseline(data_file: Path, spec: dict[str, Any], device: str, loader_workers: int) -> list[dict[str, Any]]:
    if device == "cpu":
        enable_memory_retention()
    arrays = dict(np.load(data_file))
    scenario = spec["scenario"]
    training = spec["training"]
    order = np.random.RandomState(1).permutation(len(np.unique(arrays["y_train"])))
    image_size = arrays["x_train"].shape[1]
    network = build_network(spec["network"], image_size, len(order)).to(device)
    test_steps = [transforms.Resize(size), *TO_TENSOR] if (size := spec["network"].get("size")) else TO_TENSOR
    train_steps = [transforms.RandomCrop(image_size, padding=4), transforms.RandomHorizontalFlip(), *test_steps]
    torch.backends.cudnn.benchmark = True

    def build_loader(split: str, rows: np.ndarray) -> DataLoader[Any]:
        is_train = split == "train"
        images = PilImages(
            arrays[f"x_{split}"][rows], arrays[f"y_{split}"][rows], train_steps if is_train else test_steps
        )
        options = {
            "num_workers": loader_workers,
            "persistent_workers": loader_workers > 0,
            "pin_memory": device != "cpu",
        }
        return DataLoader(images, training["batch_size"], shuffle=is_train, drop_last=is_train, **options)  # type: ignore[arg-type]

    base_class_count = scenario["base_classes"]
    increment = scenario["increment"]
    tasks = []
    base_rows = np.flatnonzero(np.isin(arrays["y_train"], order[:base_class_count]))
    train_network(network, build_loader("train", base_rows), training["base"]["epochs"], 0.1, device)
    memory: list[np.ndarray] = []
    for task in range(1, scenario["tasks"] + 1):
        seen_classes = order[base_class_count : base_class_count + task * increment]
        new_rows = [np.flatnonzero(arrays["y_train"] == label) for label in seen_classes[-increment:]]
        train_loader = build_loader("train", np.concatenate(new_rows + memory))
        tasks.append(train_network(network, train_loader, training["incremental"]["epochs"], 0.1 / task, device))
        memory += [np.random.permutation(rows)[:EXEMPLARS_PER_CLASS] for rows in new_rows]
        tasks[-1]["accuracy"] = compute_accuracy(
            network, build_loader("test", np.flatnonzero(np.isin(arrays["y_test"], seen_classes))), device
        )
        torch.save(network.state_dict(), "checkpoint.pt")
    return tasks


if __name__ == "__main__":
    task_results = run_baseline(
        Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_bytes()), sys.argv[3], int(sys.argv[4])
    )
    print(json.dumps({"items": [{"tasks": task_results}]}))
