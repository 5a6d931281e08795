"""Private, auditable secure aggregation for federated learning."""

from typing import TYPE_CHECKING, Any

from secagg.errors import InputError, SecaggError

if TYPE_CHECKING:
    from secagg.study.mean import PrivateMean, private_mean

__all__ = ["InputError", "PrivateMean", "SecaggError", "private_mean"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts without NumPy or SEAL.
    if name in __all__:
        from secagg.study import mean

        return getattr(mean, name)
    raise AttributeError(f"module 'secagg' has no attribute {name!r}")
