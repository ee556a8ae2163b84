"""Write 10 classes of CIFAR-100 in four styles, which are the domains of study.yaml. No image is in two domains.

Usage: python make_dataset.py cifar100.npz styles.npz
"""

import sys

import numpy as np
from PIL import Image, ImageFilter, ImageOps

CLASSES = range(0, 100, 10)
MAX_CLASS_SIZE = 120
STYLES = {
    "photo": lambda image: image,
    "negative": ImageOps.invert,
    "sketch": lambda image: image.convert("L").filter(ImageFilter.CONTOUR).convert("RGB"),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
}

if __name__ == "__main__":
    source = np.load(sys.argv[1])
    arrays = {}
    for split in "train", "test":
        images, labels = source[f"x_{split}"], source[f"y_{split}"]
        indices = np.concatenate([np.flatnonzero(labels == label)[:MAX_CLASS_SIZE] for label in CLASSES])
        domains = np.resize(list(STYLES), len(indices))
        styled = [
            STYLES[domain](Image.fromarray(image)) for domain, image in zip(domains, images[indices], strict=True)
        ]
        arrays |= {f"x_{split}": np.stack(styled), f"y_{split}": labels[indices], f"domain_{split}": domains}
    np.savez(sys.argv[2], **arrays)
