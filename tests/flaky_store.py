"""`flaky://`, a store in this process's memory that fails as s3fs and gcsfs do: with errors that are no `OSError`."""

import time

import fsspec
from fsspec.implementations.memory import MemoryFileSystem


class EndpointConnectionError(ValueError):
    pass


class FlakyStore(MemoryFileSystem):
    protocol = "flaky"
    away_until = 0.0

    @classmethod
    def go_away(cls, seconds):
        cls.away_until = time.monotonic() + seconds

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("flaky://"))

    def __getattribute__(self, name):
        if name in ("info", "ls", "cat_file", "pipe_file", "rm_file") and time.monotonic() < FlakyStore.away_until:
            raise EndpointConnectionError("the store is away")
        return super().__getattribute__(name)


fsspec.register_implementation("flaky", FlakyStore, clobber=True)
