"""A stage's checkpoints: one file each, whole or absent, on disk or in a bucket."""

import io
import re
import zipfile
from typing import Any

import torch

from unhaze.errors import TrainingError
from unhaze.storage import Location
from unhaze.versioning import Migrations, get_current_version, upgrade_document

_STATE_MIGRATIONS: Migrations[dict[str, Any]] = ()
FORMAT_VERSION = get_current_version(_STATE_MIGRATIONS)
_NAME = re.compile(r"step-\d{9}\.pt")


class Checkpoints:
    def __init__(self, directory: Location, keep: int) -> None:
        self._directory, self._keep = directory, keep

    def save(self, step: int, state: dict[str, Any]) -> Location:
        buffer = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, "step": step, **state}, buffer)
        file = self._directory / f"step-{step:09d}.pt"
        file.write(buffer.getvalue())
        for old in self._list_files()[: -self._keep]:
            old.delete()
        self._directory.delete_keys([key for key in self._directory.list_keys() if key.endswith(".partial")])
        return file

    def load_latest(self) -> dict[str, Any] | None:
        """The newest one that opens: a power cut can damage a file after it was renamed into place."""
        files = self._list_files()
        for file in reversed(files):
            content = io.BytesIO(file.read())
            try:
                if zipfile.ZipFile(content).testzip():  # torch.load would not notice wrong bytes
                    continue
                content.seek(0)
                state: dict[str, Any] = torch.load(content, map_location="cpu", weights_only=True)
            except Exception:  # damage shows as any of many exception classes
                continue
            return upgrade_document(state, state["format_version"], _STATE_MIGRATIONS, file, TrainingError)
        if files:
            raise TrainingError(
                f"every checkpoint in {self._directory} is damaged; delete them to restart the stage"
            )
        return None

    def _list_files(self) -> list[Location]:
        return [self._directory / key for key in self._directory.list_keys() if _NAME.fullmatch(key)]
