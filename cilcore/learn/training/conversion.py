"""Zero-copy conversion between CPU tensors and the arrays of `cilcore.results.arrays`."""

import numpy as np
import torch
from torch import Tensor

from cilcore.errors import CilError
from cilcore.results.arrays import DTYPES_BY_NAME, get_dtype_name


def convert_to_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, tensor in tensors.items():
        if (dtype := DTYPES_BY_NAME.get(str(tensor.dtype).removeprefix("torch."))) is None:
            raise CilError(f"tensor {name} has the dtype {tensor.dtype}, which safetensors cannot store")
        storage_dtype = getattr(torch, _get_storage_dtype(dtype).name)
        arrays[name] = tensor.view(storage_dtype).numpy().view(dtype)
    return arrays


def convert_to_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    tensors = {}
    for name, array in arrays.items():
        storage = torch.from_numpy(array.view(_get_storage_dtype(array.dtype)))
        tensors[name] = storage.view(getattr(torch, get_dtype_name(array.dtype)))
    return tensors


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    return dtype[0] if dtype.names else dtype
