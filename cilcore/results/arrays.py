"""Read and write safetensors content as NumPy arrays, in every dtype and without torch.

A dtype that NumPy lacks, such as bfloat16, is a structured dtype whose only field has its name and holds its bits.
"""

import zlib

import numpy as np

PACKED_FLOAT4 = "float4_e2m1fn_x2"
_NATIVE_DTYPES = {"BOOL": "bool", "C64": "complex64"} | {
    f"{code}{bits}": f"{kind}{bits}"
    for code, kind, widths in (
        ("F", "float", (16, 32, 64)),
        ("I", "int", (8, 16, 32, 64)),
        ("U", "uint", (8, 16, 32, 64)),
    )
    for bits in widths
}
_OPAQUE_DTYPES = {
    "BF16": ("bfloat16", "int16"),
    "F8_E4M3": ("float8_e4m3fn", "uint8"),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", "uint8"),
    "F8_E5M2": ("float8_e5m2", "uint8"),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", "uint8"),
    "F8_E8M0": ("float8_e8m0fnu", "uint8"),
    "F4": (PACKED_FLOAT4, "uint8"),
}
_DTYPES_BY_CODE = {code: np.dtype(name) for code, name in _NATIVE_DTYPES.items()} | {
    code: np.dtype([field]) for code, field in _OPAQUE_DTYPES.items()
}


def get_dtype_name(dtype: np.dtype) -> str:
    """Return the name that torch and safetensors use for `dtype`."""
    return dtype.names[0] if dtype.names else dtype.name


DTYPES_BY_NAME = {get_dtype_name(dtype): dtype for dtype in _DTYPES_BY_CODE.values()}


def load_arrays(content: bytes) -> dict[str, np.ndarray]:
    """Return writable arrays. Raise `safetensors.SafetensorError` if `content` is damaged."""
    from safetensors import SafetensorError, deserialize

    arrays = {}
    for name, entry in deserialize(content):
        if (dtype := _DTYPES_BY_CODE.get(entry["dtype"])) is None:
            raise SafetensorError(f"tensor {name} has the unsupported dtype {entry['dtype']}")
        shape = list(entry["shape"])
        if get_dtype_name(dtype) == PACKED_FLOAT4:
            shape[-1] //= 2  # The header counts values, and an element holds two.
        arrays[name] = np.frombuffer(entry["data"], dtype).reshape(shape)
    return arrays


def dump_arrays(arrays: dict[str, np.ndarray], metadata: dict[str, str] | None = None) -> bytes:
    from safetensors import TensorSpec, serialize

    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}  # It keeps the pointers valid.
    specs = {
        name: TensorSpec(
            dtype=get_dtype_name(array.dtype), shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes
        )
        for name, array in contiguous.items()
    }
    return bytes(serialize(specs, metadata=metadata))


def compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    """Return the CRC-32 of a checkpoint's `arrays`. safetensors itself detects only a wrong length."""
    total = 0
    for name, array in sorted(arrays.items()):
        header = f"{name}{get_dtype_name(array.dtype)}{array.shape}"
        total = zlib.crc32(array.tobytes(), zlib.crc32(header.encode(), total))
    return total


def dump_checksummed_arrays(arrays: dict[str, np.ndarray]) -> bytes:
    return dump_arrays(arrays | {"checksum": np.array(compute_checksum(arrays))})


def load_checksummed_arrays(content: bytes | None) -> dict[str, np.ndarray]:
    """Invert `dump_checksummed_arrays`. Return {} if `content` is missing or corrupt."""
    from safetensors import SafetensorError

    try:
        arrays = load_arrays(content or b"")
    except SafetensorError:
        return {}
    return arrays if np.array_equal(arrays.pop("checksum", -1), compute_checksum(arrays)) else {}
