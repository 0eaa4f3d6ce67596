"""The settings that a stored run had."""

from stampede.service.config.load import Request
from stampede.service.config.text import read_file
from stampede.service.files.folder import CONFIG, RunFolder


def stored_request(folder: RunFolder) -> Request:
    return Request("run", read_file(folder.fetch(CONFIG)), [], [])
