"""What MkDocs needs to know of pages that are also read in the repository."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """The README is the first page. It and the changelog lie outside this folder."""
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = (ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))


def on_page_markdown(markdown: str, **_: object) -> str:
    """The site has no source files, so a link to one becomes its path. A broken link stays, and fails the build."""

    def as_path(link: re.Match[str]) -> str:
        return f"`{link[1]}`" if (ROOT / link[1]).exists() else link[0]

    return re.sub(r"\[[^\]]+\]\(\.\./([^)]+)\)", as_path, markdown)
