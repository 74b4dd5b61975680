"""The file: an uncompressed zip of one JSON document and the arrays that it refers to by number."""

import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nestlap.errors import ModelError

FORMAT = 1

_DOCUMENT = "nestlap.json"


def write(path: Path, content: Any, arrays: Sequence[np.ndarray]) -> None:
    """Write the file whole or not at all."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise ModelError(f"Cannot save to {path}: there is no folder {target.parent}. Create it first.")
    if target.exists() and not target.is_file():
        raise ModelError(f"Cannot save to {path}, which is not a file. Give a file's name, such as 'fit.nestlap'.")
    document = json.dumps({"format": FORMAT, "arrays": len(arrays), "content": content}, allow_nan=False)
    temporary = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_DOCUMENT), document)
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> tuple[Any, list[np.ndarray]]:
    """The content and the arrays, each checked against its CRC before it is parsed."""
    foreign = ModelError(f"{path} is not a saved nestlap fit. Give a file that fit.save wrote.")
    with path.open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        with as_damage(path), zipfile.ZipFile(file) as archive:
            if _DOCUMENT not in archive.namelist():
                raise foreign
            document = json.loads(archive.read(_DOCUMENT))
            if document["format"] > FORMAT:
                raise ModelError(
                    f"{path} was saved in format {document['format']} by a newer nestlap, and this one reads up to "
                    f"format {FORMAT}. Upgrade nestlap."
                )
            members = (io.BytesIO(archive.read(f"{number}.npy")) for number in range(document["arrays"]))
            return document["content"], [np.lib.format.read_array(each, allow_pickle=False) for each in members]


@contextmanager
def as_damage(path: Path) -> Iterator[None]:
    """Blame the file for whatever goes wrong in reading it."""
    try:
        yield
    except ModelError:
        raise
    except ImportError as error:
        raise ModelError(f"The data in {path} need a package that is missing here ({error}). Install it.") from error
    except Exception as error:  # broken bytes can fail in any way
        raise ModelError(
            f"{path} is truncated or damaged ({type(error).__name__}: {error}). Copy or save it again."
        ) from error
