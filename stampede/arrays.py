"""Arrays of numpy or torch, for code that serves both. This module does not import torch, and so starts quickly."""

import sys
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Batch = dict[str, Any]
"""Arrays by name, all of numpy or all of torch."""


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
