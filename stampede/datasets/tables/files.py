"""The files that make up a table: one file, a folder or a pattern, on this disk or at a URI that fsspec can reach."""

import os
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from stampede.errors import BadInput
from stampede.working_folder import located

_PARQUET = (".parquet", ".parq", ".pq")
_IN_A_FOLDER = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET)
_PACKED = (".zip", ".bz2", ".xz", ".zst")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", *_PACKED)
_PACKED_TABLES = tuple(kind + packed for kind in (".csv", ".tsv") for packed in _PACKED)
_LOG_OF_VERSIONS = re.compile(r"/_delta_log/|/metadata/[^/]*\.metadata\.json$|/\.hoodie/")


class File(NamedTuple):
    name: str  # as messages call it
    path: Path  # a link or a copy, under a name that DuckDB cannot take for a pattern or a URI
    partitions: dict[str, str]  # the columns that its folders give, as in `shop=north/part-0.parquet`


class _Disk(LocalFileSystem):  # type: ignore[misc]
    """fsspec would pass over a link to a folder. This follows it, unless it leads back up."""

    def info(self, path: Any, **kwargs: Any) -> dict[str, Any]:
        entry = super().info(path, **kwargs)
        link = Path(entry["name"])
        leads_on = entry["islink"] and link.is_dir() and not link.parent.resolve().is_relative_to(link.resolve())
        return entry | {"type": "directory"} if leads_on else entry


def fetch_files(source: str, folder: Path) -> list[File]:
    """Links or downloads them into `folder`. They are in the order of their names, with `9` before `10`."""
    if source.lower().endswith(_OTHER_FORMATS):
        raise BadInput(f"dataset.path: {source} must be a .csv, .tsv, .csv.gz or .parquet file. Save it as one.")
    remote, files = "://" in source, []
    try:
        system, path = fsspec.url_to_fs(source) if remote else (_Disk(), _absolute(source))
        for number, each in enumerate(sorted(_find(system, path), key=_in_counting_order)):
            kind = ".parquet" if each.lower().endswith(_PARQUET) else ".csv" + ".gz" * each.lower().endswith(".gz")
            own = folder / f"{number}{kind}"
            if remote:
                system.get_file(each, str(own))
            else:
                own.symlink_to(each)
            name = source if each == path else system.unstrip_protocol(each) if remote else each
            parts = (part.partition("=") for part in each.split("/")[:-1])
            files.append(File(name, own, {unquote(key): unquote(value) for key, sign, value in parts if sign}))
    except FileNotFoundError:
        files = []
    except Exception as error:  # each file system has its own errors
        raise BadInput(f"dataset.path: cannot read {source}: {error}") from None
    if not files:
        raise BadInput(f"dataset.path: there is no file {source}, nor a folder or pattern with CSV or Parquet files.")
    return files


def names_give_order(files: list[File]) -> bool:
    """Whether the files' names differ only in a count, or in a date that begins with the year."""
    if len({re.sub(r"\d+", "", file.name) for file in files}) > 1:
        return False
    numbers = zip(*(re.findall(r"\d+", file.name) for file in files), strict=False)
    fields = [set(field) for field in numbers]
    varying = [place for place, field in enumerate(fields) if len(field) > 1]
    years = [place for place, field in enumerate(fields) if all(re.match(r"(19|20)\d\d", each) for each in field)]
    counted = len(varying) == 1 and max(map(len, fields[varying[0]])) not in (4, 6, 8)
    padded = len(varying) == 1 and all(each.startswith("00") for each in fields[varying[0]])
    return counted or padded or any(varying[0] - 2 <= place <= varying[0] for place in years)


def _absolute(source: str) -> str:
    return posixpath.normpath(located(source))


def _find(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    """A name that exists is never taken for a pattern."""
    try:
        if system.info(path)["type"] == "file":
            return [path]
        top, matches = path, [path]
    except FileNotFoundError:  # `exists` would also say no if the storage fails
        top, matches = posixpath.dirname(re.split(r"[*?[]", path)[0]), system.glob(path)
    found = {name for match in matches for name in system.find(match)}
    if any(_LOG_OF_VERSIONS.search(name) for name in found):
        raise ValueError("a Delta Lake, Iceberg or Hudi table keeps files of its old versions. Export it as Parquet.")
    # Spark and editors leave files and folders of their own beside the data.
    found = {name for name in found if not re.search(r"/[._](?![^/]*=)", name.removeprefix(top.rstrip("/")))}
    for name in sorted(found):
        if name.lower().endswith(_PACKED_TABLES) and name.rpartition(".")[0] not in found:
            raise ValueError(f"{name} would be left out. Unpack it, or pack it with gzip.")
    tables = {name for name in found if name.lower().endswith(_IN_A_FOLDER)} | found.intersection(matches)
    return _without_second_names(tables, top) if isinstance(system, _Disk) else list(tables)


def _without_second_names(files: set[str], top: str) -> list[str]:
    """A file that a link such as `latest` also leads to counts once, under its own name."""
    real = {name: os.path.realpath(name) for name in sorted(files)}
    own_last = sorted(real, key=lambda name: real[name].endswith(name.removeprefix(top)))
    return list({real[name]: name for name in own_last}.values())


def _in_counting_order(name: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]
