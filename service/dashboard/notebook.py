"""A progress bar in a Jupyter notebook. It is plain HTML, so it needs no widgets and stays in the saved notebook."""

import html
import importlib
import math
import time
from typing import Any

_SECONDS_BETWEEN_UPDATES = 0.2


class NotebookBar:
    def __init__(self) -> None:
        self._handle: Any = importlib.import_module("IPython.display").DisplayHandle()
        self._updated_at = -math.inf

    def update(self, text: str, share: float) -> None:
        if share < 1 and time.monotonic() < self._updated_at + _SECONDS_BETWEEN_UPDATES:
            return
        bar = f'<progress value="{share:.3f}"></progress> <code>{html.escape(text)}</code>'
        show = self._handle.display if self._updated_at == -math.inf else self._handle.update
        show({"text/html": bar, "text/plain": text}, raw=True)
        self._updated_at = time.monotonic()
