"""Filming an episode."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stampede.actors.frame_rate import measuring_frame_rate
from stampede.arrays import Array, to_numpy
from stampede.envs.source import EnvSource, Source
from stampede.envs.spec import Spec
from stampede.envs.vector import Envs
from stampede.errors import BadInput
from stampede.importing import import_extra

MOST_FRAMES = 3000


class Camera:
    """One environment and its picture: what it renders or, if it cannot, the image that it observes."""

    def __init__(self, source: Source, spec: Spec, count: int = 1, envs: Envs | None = None) -> None:
        """It films the first of `count` new environments, or of `envs`."""
        self._ffmpeg = import_extra("imageio_ffmpeg", "video")
        rendering = source.rendering()
        in_this_process = source.one_by_one() if isinstance(source, EnvSource) and source.processes else source
        self.envs = envs or Envs(rendering or in_this_process, spec.with_critic("own"), count, 0, "a video")
        images = [part for part in spec.parts if part.dtype == np.uint8 and _is_image(part.shape)]
        self._part = None if rendering or not images else images[0]
        if not (self._part or (rendering and _is_image(np.shape(self.envs.batch.render())))):
            if not envs:
                self.envs.close()
            raise BadInput(f'A video needs {source.name} to take render_mode="rgb_array", or to observe an image.')

    def picture(self) -> Array:
        """[height, width, 3] bytes."""
        part = self._part
        if part:
            picture = to_numpy(self.envs.obs[part.key][: self.envs.spec.agents]).reshape(-1, *part.shape)[-1]
        else:
            picture = self.envs.batch.render()
        picture = np.atleast_3d(picture)
        return np.ascontiguousarray(np.broadcast_to(picture, (*picture.shape[:2], 3)), np.uint8)

    @contextlib.contextmanager
    def recording(self, keep: Callable[[bytes], None]) -> Iterator[Callable[[], None]]:
        """Yields the shutter, which is for after the reset and after each step. The MP4 goes to `keep` at the end.

        Frames are encoded as they come, from the first step on, which shows the frame rate.
        """
        waiting: list[Array] = []
        writer: Any = None
        frame_rate: Callable[[], float] | None = None

        def shoot() -> None:
            nonlocal writer, frame_rate
            waiting.append(self.picture())
            if frame_rate is None:  # only now, because a reset may step the inner environment too
                frame_rate = measuring.enter_context(measuring_frame_rate(self.envs.batch.env))
            elif writer is None:
                writer = encoding.enter_context(contextlib.closing(self._writer(path, waiting[0], frame_rate())))
                measuring.close()
            while writer and waiting:
                writer.send(waiting.pop(0))

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "video.mp4")
            with contextlib.ExitStack() as encoding, contextlib.ExitStack() as measuring:
                yield shoot
            keep(path.read_bytes())

    def _writer(self, path: Path, first: Array, rate: float) -> Any:
        height, width, _ = first.shape
        options = {"fps": rate, "macro_block_size": 2, "ffmpeg_log_level": "error"}
        writer = self._ffmpeg.write_frames(str(path), (width, height), **options)
        writer.send(None)
        return writer


def _is_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))
