"""Gathers the GPU tests, the demo, the wheel and random programs into one folder.

    pack.py FOLDER [random]

The last word packs the random programs alone.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTED_PACKAGES = [
    "tlx-compiler-tests",
    "tlx-differential",
    "tlx-kernels",
    "tlx-runtime",
    "tlx-tests",
]
RANDOM_PROGRAMS = {"sm_90a": 2000, "sm_100a": 125}


def build(*command: str, debug_kernels: bool) -> list[dict]:
    """Runs a cargo command, and returns its messages about the programs that it built."""
    output = subprocess.run(
        ["cargo", *command, "--message-format=json-render-diagnostics"],
        env=os.environ | {"TLX_DEBUG": str(int(debug_kernels))},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        check=True,
    )
    messages = map(json.loads, output.stdout.splitlines())
    return [message for message in messages if message.get("executable")]


def copy_stripped(program: str, to: Path) -> None:
    subprocess.run(["strip", "-o", to, program], check=True)


def gpu_tests(program: str) -> list[str]:
    listing = subprocess.check_output([program, "--list", "--ignored", "gpu"], text=True)
    return [line.removesuffix(": test") for line in listing.splitlines() if line.endswith(": test")]


def pack_rust_tests(bundle: Path) -> None:
    """Copies each program that has GPU tests, and lists them as `PROGRAM TEST` lines."""
    lines = []
    packages = [f"--package={package}" for package in TESTED_PACKAGES]
    for built in build("test", "--release", "--no-run", *packages, debug_kernels=True):
        folder = Path(built["manifest_path"]).parent.name
        name, program = f"{folder}.{built['target']['name']}", built["executable"]
        if built["profile"]["test"] and (tests := gpu_tests(program)):
            copy_stripped(program, bundle / "rust" / name)
            lines += [f"{name} {test}\n" for test in tests]
    (bundle / "rust" / "tests.txt").write_text("".join(sorted(lines)))


def compress(folder: Path) -> None:
    # Several programs embed the same kernels, so the dictionary must reach from one to the next.
    xz = os.environ | {"XZ_OPT": "--lzma2=preset=6,dict=256MiB"}
    command = ["tar", "cJf", f"{folder.name}.tar.xz", "--remove-files", folder.name]
    subprocess.run(command, cwd=folder.parent, env=xz, check=True)


def pack_random_programs(bundle: Path) -> None:
    folder = bundle / "random"
    [built] = build("build", "-p", "tlx-random", debug_kernels=False)
    for arch, count in RANDOM_PROGRAMS.items():
        subprocess.run([built["executable"], "pack", arch, str(count), folder / arch], check=True)
    copy_stripped(built["executable"], folder / "tlx-random")
    compress(folder)


def pack_product(bundle: Path) -> None:
    (bundle / "rust").mkdir()
    pack_rust_tests(bundle)
    [demo] = build("build", "--release", "-p", "tlx-examples", "--bin", "demo", debug_kernels=False)
    copy_stripped(demo["executable"], bundle / "rust/demo")
    compress(bundle / "rust")
    [wheel] = ROOT.glob("target/wheels/tlx_kernels-*.whl")
    shutil.copy(wheel, bundle)
    python, caches = ROOT / "kernels/python", shutil.ignore_patterns("__pycache__")
    # The tests import the race from `bench`.
    for folder in "tests", "bench":
        shutil.copytree(python / folder, bundle / "python" / folder, ignore=caches)
    not_bundles = shutil.ignore_patterns("*.cubin", "*.ir", "*.ll", "*.ptx")
    shutil.copytree(ROOT / "target/how-to/kernels", bundle / "how-to", ignore=not_bundles)
    compress(bundle / "how-to")
    shutil.copy(python / "pyproject.toml", bundle / "python")


def pack(bundle: Path, only_random: bool) -> None:
    shutil.rmtree(bundle, ignore_errors=True)
    bundle.mkdir(parents=True)
    pack_random_programs(bundle)
    if not only_random:
        pack_product(bundle)
    shutil.copy(Path(__file__).with_name("run"), bundle)

    size = sum(path.stat().st_size for path in bundle.rglob("*"))
    run = "run random" if only_random else "run"
    print(
        f"{bundle} holds {size / 1e6:.1f} MB. Copy it to a machine with a GPU, and start `{run}`."
    )


if __name__ == "__main__":
    pack(ROOT / sys.argv[1], only_random=sys.argv[2:] == ["random"])
