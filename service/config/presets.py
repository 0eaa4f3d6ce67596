"""The presets' files. Listing them needs no torch, so it is quick."""

from pathlib import Path

FOLDER = Path(__file__).parents[1] / "presets"


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}
