"""Photos that are stored whole, against torchvision's transforms of the original files."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from sklearn.datasets import load_sample_image
from torchvision import transforms
from torchvision.transforms import functional

from cilcore.data.pixels import fit_image
from cilcore.data.sample_names import find_train_indices
from cilcore.learn.components.networks.pretrained import Timm
from cilcore.learn.components.networks.resnet18 import build_resnet18
from cilcore.learn.data import prefetch
from cilcore.learn.data.dataset import DeviceDataset
from cilcore.learn.data.resized_crop import Boxes, ResizedCropper, get_image_sizes, sample_boxes
from cilcore.learn.runtime.gpu_simulation import RecordedGraph
from cilcore.spec.recipe import Noise
from tests.support.dataset_sources import decode_and_verify, encode_image, write_zip

BICUBIC = transforms.InterpolationMode.BICUBIC
SIZES = [(500, 375), (281, 427), (640, 300), (400, 400), (300, 303)]


@pytest.fixture(scope="module")
def photos():
    samples = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    return [samples[index % 2].crop((0, 0, *size)) for index, size in enumerate(SIZES)]


@pytest.fixture(scope="module")
def dataset(photos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    files = {f"train/{index % 2}/{index}.bmp": encode_image(photo, "BMP") for index, photo in enumerate(photos)}
    files |= {f"test/{index}/0.bmp": encode_image(photos[index].rotate(180), "BMP") for index in range(2)}
    decoded = decode_and_verify(directory, write_zip(directory / "source", files))
    return DeviceDataset(decoded.directory, None, torch.device("cpu"))


@pytest.fixture(scope="module")
def stored(dataset):
    """The squares and the margins, in the order of `photos`."""
    indices = find_train_indices(dataset.directory, [f"{index}.bmp" for index in range(len(SIZES))])
    return dataset.load_pixels("train")[indices], dataset.load_margins()[indices]


def make_boxes(*boxes, is_flipped=False):
    values = torch.tensor(boxes, dtype=torch.float32)
    return Boxes(values[:, :2], values[:, 2:], torch.full((len(boxes), 1), is_flipped))


def compute_errors(actual, expected):
    return np.abs(np.asarray(actual, float) - np.asarray(expected, float))


def test_evaluation_input_equals_torchvisions_resize_and_center_crop(photos, dataset, stored):
    assert (dataset.info.shape, dataset.info.margin) == ((256, 256, 3), 64)
    transform = transforms.Compose([transforms.Resize(256, BICUBIC), transforms.CenterCrop(224), transforms.ToTensor()])
    expected = torch.stack(list(map(transform, photos)))
    images = stored[0].permute(0, 3, 1, 2) / 255
    timm = Timm((256, 256, 3), name="test_vit", pretrained=False, size=224, crop=0.875, mean=0, sd=1).eval()
    resnet = build_resnet18((256, 256, 3), crop=0.875)
    assert torch.equal(timm.prepare(images), expected)
    assert torch.equal(timm.prepare(expected), expected)  # A teacher in eval mode does not crop a fused crop again.
    torch.testing.assert_close(resnet.conv1(images), resnet.conv1(expected))


@pytest.mark.parametrize("size", [224, 64])
def test_crops_equal_torchvisions_for_equal_boxes(photos, stored, size):
    resized = [functional.resize(photo, 256, BICUBIC) for photo in photos]
    assert get_image_sizes(*stored).tolist() == [[photo.height, photo.width] for photo in resized]
    drawn = sample_boxes(get_image_sizes(*stored), (0.05, 1), torch.Generator().manual_seed(0), True)
    entire = [(0, 0, photo.height, photo.width) for photo in resized]
    corners = [(photo.height - 70, photo.width - 60, 70, 60) for photo in resized]
    for boxes in (drawn, make_boxes(*entire), make_boxes(*corners, is_flipped=True)):
        crops = ResizedCropper((size, size)).resample_boxes(*stored, boxes)
        for photo, crop, start, length, is_flipped in zip(resized, crops, *boxes, strict=True):
            expected = functional.resized_crop(photo, *start.int().tolist(), *length.int().tolist(), [size, size])
            errors = compute_errors(crop, functional.hflip(expected) if is_flipped else expected)
            # Beyond 3:2, the margins are compressed.
            assert errors.max() < 1.1 if max(photo.size) <= 384 else errors.mean() < 10


@pytest.mark.parametrize("size", [(256, 341), (384, 256), (256, 2000)])
def test_boxes_are_distributed_as_torchvisions(size):
    boxes = sample_boxes(torch.tensor([size] * 2000).float(), (0.05, 1), torch.Generator().manual_seed(0), True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        image = torch.empty(size)
        expected = [transforms.RandomResizedCrop.get_params(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    for actual_values, expected_values in zip(torch.cat(boxes[:2], 1).T, np.array(expected).T, strict=True):
        assert stats.ks_2samp(actual_values, expected_values).statistic < 0.07
    assert boxes.is_flipped.float().mean() == pytest.approx(0.5, abs=0.04)


def test_small_padded_image_is_resampled_once(photos):
    photo = photos[0].resize((32, 32))
    cropper = ResizedCropper((224, 224), padding=4)
    (crop,) = cropper.resample_boxes(torch.tensor(np.array(photo))[None], None, make_boxes((1, 12, 20, 27)))
    expected = functional.resized_crop(functional.pad(photo, 4), 1, 12, 20, 27, [224, 224])
    assert compute_errors(crop, expected).max() < 1.1


def test_crop_reads_no_tensor_on_the_host(stored):
    with RecordedGraph() as graph:
        ResizedCropper((16, 16))(*stored, torch.Generator())
    assert not graph.has_data_dependent_output()


@pytest.mark.parametrize("size", [(1, 30_000), (9, 8), (3, 3)])
def test_extreme_photo_has_a_constant_stored_size(size):
    content = torch.tensor(list(fit_image(Image.new("L", size, 90), (8, 8, 1), 2)), dtype=torch.uint8)
    crop = ResizedCropper((8, 8))(content[:64].view(1, 8, 8, 1), content[None, 64:], torch.Generator().manual_seed(0))
    torch.testing.assert_close(crop, torch.full((1, 8, 8, 1), 90.0))


def test_stored_noise_covers_the_margins(dataset):
    noise = Noise(kind="salt_pepper", amount=0.2, share=0.6)
    clean, noisy = dataset.load_margins(), dataset.load_margins(noise)
    assert torch.equal(
        get_image_sizes(dataset.load_pixels("train"), noisy), get_image_sizes(dataset.load_pixels("train"), clean)
    )
    expected = (dataset.load_pixels("train", noise) != dataset.load_pixels("train")).flatten(1).float().mean(1)
    torch.testing.assert_close((clean != noisy).float().mean(1), expected, atol=0.02, rtol=0)


def test_rows_are_gathered_in_order_with_a_bounded_lookahead():
    arrays = [torch.arange(200).view(50, 4), torch.arange(50).byte()]
    chunks = torch.randperm(50, generator=torch.Generator().manual_seed(0)).split(4)
    requested = []
    gathered = prefetch.gather_ahead(arrays, (requested.append(chunk) or chunk for chunk in chunks), pin_memory=False)
    for number, (chunk, rows) in enumerate(zip(chunks, gathered, strict=True), 1):
        assert [row.tolist() for row in rows] == [array[chunk].tolist() for array in arrays]
        assert len(requested) == min(len(chunks), number + prefetch.GATHER_DEPTH)
    next(prefetch.gather_ahead(arrays, chunks, pin_memory=False))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gather")]
