"""Writes samples as a decoded dataset.

Images are sorted by class, domain and pixel digest, so the arrays and the hash do not depend on the source's order.
"""

import hashlib
import json
import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cilcore.data import limits
from cilcore.data.parallel import map_batches
from cilcore.data.sample_names import NAMES_FILE
from cilcore.data.samples import ProgressCallback, Samples
from cilcore.data.writing import splits
from cilcore.data.writing.rows import RowFile
from cilcore.data.writing.sizing import choose_shape
from cilcore.spec.dataset_info import INFO_FILE, MARGINS_FILE, DatasetInfo, count_margin_bytes

_BATCH_BYTES = 2 * limits.MIB
_BATCH_IMAGES = 256


def write_dataset(
    samples: Samples, target: Path, *, size: int | None = None, progress: ProgressCallback | None = None
) -> DatasetInfo:
    splits.check_classes(samples)
    table = splits.SampleTable(samples)
    classes = table.classes
    count = len(classes)
    report = progress or (lambda *_: None)
    report(0, count)
    # Reading the headers and decoding are two passes, and each is half of the progress.
    shape, margin, notes = choose_shape(samples.images, size, lambda done, _: report(done // 2, count))
    square_bytes = math.prod(shape)
    margin_bytes = count_margin_bytes(shape, margin)
    limits.check_decoded_bytes(count * (square_bytes + margin_bytes), target)

    with ExitStack() as exit_stack:
        rows = RowFile(exit_stack.enter_context((target / "train_images.npy").open("w+b")), count, shape)
        margin_rows = None
        if margin:
            margin_rows = RowFile(exit_stack.enter_context((target / MARGINS_FILE).open("w+b")), count, (margin_bytes,))
        digests = np.empty(count, dtype="S16")
        batch_size = max(1, min(_BATCH_IMAGES, _BATCH_BYTES // square_bytes))
        written_count = 0
        for batch in map_batches(lambda index: samples.images.get_read_task(index, shape, margin), count, batch_size):
            rows.write(written_count, b"".join(image[:square_bytes] for image in batch))
            if margin_rows:
                margin_rows.write(written_count, b"".join(image[square_bytes:] for image in batch))
            digests[written_count : written_count + len(batch)] = [hashlib.sha256(i).digest()[:16] for i in batch]
            written_count += len(batch)
            report((count + written_count) // 2, count)
        is_test = table.select_test_samples(digests)
        if not any(samples.is_test):
            notes.append(splits.HELD_OUT_NOTE)
        train_count = int((~is_test).sum())
        order = np.lexsort((digests, table.domains, classes, is_test))
        rows.reorder_rows(order.tolist())
        rows.move_tail(train_count, target / "test_images.npy")
        if margin_rows:  # Evaluation reads only the centre square.
            margin_rows.reorder_rows(order.tolist())
            margin_rows.truncate_rows(train_count)

    np.save(target / "train_classes.npy", np.sort(classes[~is_test]))
    np.save(target / "test_classes.npy", np.sort(classes[is_test]))
    names = samples.names or range(count)
    (target / NAMES_FILE).write_text(json.dumps([str(names[index]) for index in order[:train_count].tolist()]))
    info = DatasetInfo(
        hash="0" * 32,
        shape=shape,
        margin=margin,
        bits=samples.images.bits,
        notes=[*samples.notes, *notes, *splits.describe_overlap(digests, is_test)],
        **table.describe_contents(is_test),
    )
    return write_info(info.model_copy(update={"hash": _compute_content_hash(info, digests[order])}), target)


def write_info(info: DatasetInfo, target: Path) -> DatasetInfo:
    (target / INFO_FILE).write_text(info.model_dump_json(indent=1), encoding="utf-8")
    return info


def _compute_content_hash(info: DatasetInfo, digests: NDArray[np.bytes_]) -> str:
    metadata: list[object] = [info.shape, info.labels, info.class_names, info.train_counts, info.test_counts]
    if info.domains:
        metadata += [info.domains, info.train_domain_counts, info.test_domain_counts]
    return hashlib.sha256(json.dumps(metadata).encode() + digests.tobytes()).hexdigest()[:32]
