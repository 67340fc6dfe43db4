"""The file that holds a study's progress. docs/accelerators.md describes the format."""

import glob
import json
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import filelock
import numpy as np

from adasto.results.files import check_writable, replacing
from adasto.results.versions import library_versions

FORMAT_VERSION = 1


class Snapshot:
    """A path that one process holds from `open` to `close`."""

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any]) -> None:
        self.path, self._identity = path, identity
        self._lock: Any = None

    def open(self, check_code: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        """Take the path, and return the notes and arrays saved there, if any."""
        target = check_writable(self.path)
        self._lock = filelock.FileLock(f"{target}.lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise OSError(f"Another process is using the snapshot {self.path}.") from None
        # A kill during a write leaves one of these.
        for partial in target.parent.glob(f".{glob.escape(target.name[:100])}.????????.partial"):
            partial.unlink()
        if not target.exists():
            return None
        header, arrays = self._read(target)
        self._check(header, check_code)
        return header["notes"], arrays

    def save(self, notes: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        header = {
            "adasto_snapshot": FORMAT_VERSION,
            "versions": library_versions(),
            "identity": self._identity,
            "notes": notes,
        }
        # NumPy's format has no bfloat16, so such arrays are stored as their bits.
        plain: Any = {
            k: x if x.dtype.isbuiltin == 1 else x.view(f"u{x.itemsize}") for k, x in arrays.items()
        }
        with replacing(self.path) as file:
            np.savez(file, allow_pickle=False, header=json.dumps(header), **plain)

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"Cannot resume from {self.path}: {reason}. The file is unchanged. "
            "Delete it, or give another path, to start afresh."
        )

    def _read(self, target: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        try:
            with (
                target.open("rb") as file,
                np.lib.npyio.NpzFile(file, allow_pickle=False) as content,
            ):
                arrays = dict(content)
            header = json.loads(arrays.pop("header").item())
            version = header["adasto_snapshot"]
        except PermissionError:
            raise
        except (
            zipfile.BadZipFile,
            OSError,
            EOFError,
            ValueError,
            KeyError,
            TypeError,
            RuntimeError,
        ):
            raise self.refusal("it is damaged, cut off or not a snapshot") from None
        if version != FORMAT_VERSION:
            raise self.refusal(f"it has format {version}, and this adasto reads {FORMAT_VERSION}")
        return header, arrays

    def _check(self, header: dict[str, Any], check_code: bool) -> None:
        saved, ours = header["identity"], self._identity

        def differences(kind: str) -> list[str]:
            return [name for name, value in ours[kind].items() if saved[kind].get(name) != value]

        settings, code = differences("settings"), differences("code") if check_code else []
        if not (settings or code):
            return
        reason = f"it belongs to a study with another {', '.join(settings or code)}"
        if not settings and header["versions"] != library_versions():
            versions = ", ".join(
                f"{name} {version}" for name, version in header["versions"].items()
            )
            reason += (
                f", or the same code traces differently than with {versions}. If only the "
                "libraries changed, pass Execution(check_snapshot=False)"
            )
        raise self.refusal(reason)
