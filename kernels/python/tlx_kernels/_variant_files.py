"""A name for a variant's kernels that a graph can hold, and that any process can read them by."""

import glob
import hashlib
from functools import cache
from pathlib import Path

from . import _native
from ._errors import about


def identify(folder: str, name: str) -> str:
    """The digest tells a variant from an earlier build of it in the same folder."""
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob(f"*/{glob.escape(name)}*.tlx")):
        digest.update(path.read_bytes())
    return f"{name}:{digest.hexdigest()[:16]}:{folder}"


# Kernels are never dropped, since a CUDA graph may hold them.
@cache
def read(identity: str) -> _native.Variant:
    name, _, folder = identity.split(":", 2)
    variant = _native.Variant(name, folder)
    if identify(folder, name) != identity:
        reason = f"the kernels in {folder} have changed since this graph was traced"
        raise ValueError(about(name, "variant", reason))
    return variant
