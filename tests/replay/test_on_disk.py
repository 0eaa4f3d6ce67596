import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from stampede.errors import BadInput
from stampede.replay.on_disk import mapped_columns


def test_the_room_is_taken_or_refused_where_there_is_no_fallocate(tmp_path, monkeypatch):
    monkeypatch.delattr("os.posix_fallocate", raising=False)
    monkeypatch.setattr("stampede.replay.on_disk._BYTES_AT_ONCE", 1 << 16)
    taken, remove, layout = [], shutil.rmtree, {"reward": ((), np.dtype("float32"))}

    def measure_and_remove(folder, **options):
        taken.extend(path.stat().st_blocks * 512 for path in tmp_path.rglob("*.memmap"))
        remove(folder, **options)

    monkeypatch.setattr(shutil, "rmtree", measure_and_remove)
    column = mapped_columns(layout, 100_000, str(tmp_path))["reward"]
    assert column.add_(1).sum() == 100_000 and taken[0] >= 400_000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(BadInput, match="No space left"):
        mapped_columns(layout, 100_000, str(tmp_path))
