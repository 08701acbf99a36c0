"""Loads a second build of our package beside the installed one."""

import runpy
import sys
import zipfile
from pathlib import Path

from passes import Bind

PACKAGE, ALIAS = "tlx_kernels", "tlx_kernels_before"


def unpack(wheel: Path, adapter: Path, folder: Path) -> Path:
    """Renames the package, which renames its operators too. Returns a copy of `adapter` for it."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(
            folder, [it for it in archive.namelist() if it.startswith(f"{PACKAGE}/")]
        )
    package, copy = (folder / PACKAGE).rename(folder / ALIAS), folder / "adapter.py"
    copy.write_text(adapter.read_text())
    for source in (copy, *package.rglob("*.py")):
        source.write_text(source.read_text().replace(PACKAGE, ALIAS))
    return copy


def load_adapter(path: Path) -> Bind:
    if (path.parent / ALIAS).is_dir():
        sys.path.append(str(path.parent))
    bind: Bind = runpy.run_path(str(path))["bind"]
    return bind
