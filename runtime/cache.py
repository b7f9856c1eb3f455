"""Compiled kernels on disk, keyed by their source, NVRTC's version and its options.

An entry is a zip file, whose checksums expose damage, and it appears by one rename, so processes can share the folder.
The cache is only ever a saving: an entry that cannot be read is compiled again, and one that cannot be written is not.
"""

import contextlib
import hashlib
import os
import uuid
import zipfile
from pathlib import Path

from matweld.runtime import nvrtc


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("MATWELD_CACHE_DIR") or Path(base, "matweld"))


def compiled(source: str, arch: str, contracts: bool = True) -> nvrtc.Binary:
    key = hashlib.sha256(repr((source, nvrtc.VERSION, nvrtc.options(arch, contracts))).encode()).hexdigest()
    path = folder() / f"{key}.zip"
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as entry:  # damage shows as many kinds of error
        return nvrtc.Binary(entry.read("cubin"), entry.read("ptx").decode(), entry.read("log").decode())
    binary = nvrtc.compile_source(source, arch, contracts)
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as entry:
                for name, content in vars(binary).items():
                    entry.writestr(name, content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return binary
