"""The file container: tensors and a JSON document in one safetensors file, checksummed and written atomically."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..models.fingerprint import digest
from .checks import blaming_the_file
from .schema import FORMAT_VERSION


def _checksum(version: int, document: str, tensors: dict[str, Tensor]) -> str:
    document = document if version == 1 else f"{version}{document}"
    return hashlib.sha256((document + digest((name, tensors[name]) for name in sorted(tensors))).encode()).hexdigest()


def write_archive(path: str | Path, document: Any, tensors: dict[str, Tensor]) -> None:
    path, text = Path(path).resolve(), json.dumps(document)
    tensors = {name: x.detach().cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    metadata = {"format": "posthocdir", "version": str(FORMAT_VERSION), "document": text}
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.part")
    try:
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        save_file(tensors, draft, {**metadata, "checksum": _checksum(FORMAT_VERSION, text, tensors)})
        draft.chmod(mode)  # safetensors makes its files private
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except (SafetensorError, OSError) as error:
        raise OSError(f"Could not write {path}: {error}. Any earlier file there is unchanged.") from error
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: str | Path) -> tuple[Any, dict[str, Tensor], int]:
    """The document as it was written, its tensors and its version."""
    if Path(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder. Pass the file that save() wrote.")
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file ({error}). Copy it again.") from error
    version, text = metadata.get("version", ""), metadata.get("document", "")
    if metadata.get("format") != "posthocdir":
        raise ValueError(f"{path} was not saved by posthocdir, or has been altered. Pass a file written by save().")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade posthocdir."
        )
    if not version.isdecimal() or metadata.get("checksum") != _checksum(int(version), text, tensors):
        raise ValueError(f"{path} fails its checksum: it has been altered since it was saved. Copy it again.")
    with blaming_the_file():
        return json.loads(text), tensors, int(version)
