"""A model's arrays as one vector, and back. Every array is in it, so none leaves unprotected."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from secagg.settings import Settings

Vector = NDArray[np.floating[Any]]


class ArraySpec(Settings):
    shape: tuple[NonNegativeInt, ...]
    dtype: Literal[
        "float16", "float32", "float64", "bool",
        "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    ]  # fmt: skip

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def describe(arrays: Sequence[NDArray[Any]]) -> tuple[ArraySpec, ...]:
    return tuple(
        ArraySpec.model_validate({"shape": array.shape, "dtype": array.dtype.name})
        for array in arrays
    )


def vector_dtype(specs: Sequence[ArraySpec]) -> np.dtype[Any]:
    """float32, unless an array needs float64."""
    return np.result_type(np.float32, *{spec.dtype for spec in specs}).newbyteorder("<")


def flatten(arrays: Sequence[NDArray[Any]]) -> Vector:
    return np.concatenate([array.ravel() for array in arrays], dtype=vector_dtype(describe(arrays)))


def unflatten(vector: Vector, specs: Sequence[ArraySpec]) -> list[NDArray[Any]]:
    parts = np.split(vector, np.cumsum([spec.size for spec in specs])[:-1])
    return [
        _cast(part, np.dtype(spec.dtype)).reshape(spec.shape)
        for part, spec in zip(parts, specs, strict=True)
    ]


def _cast(values: Vector, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "b":
        return values > 0.5
    if dtype.kind in "iu":
        # Noise can push a value out of range. The float nearest a 64-bit maximum is past it.
        limits = np.iinfo(dtype)
        highest = np.floor(np.nextafter(limits.max + 1.0, 0))
        values = np.clip(np.rint(values, dtype=np.float64), limits.min, highest)
    return values.astype(dtype)
