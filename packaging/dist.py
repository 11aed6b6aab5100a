"""Usage: dist.py TREE FOLDER. Packs an installed tree as a tarball and as a Python wheel."""

import base64
import hashlib
import platform
import re
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PLAIN = 0o644
SUMMARY = "A collective communication library that replaces RCCL and NCCL"


def version_of(tree: Path) -> str:
    return subprocess.check_output([tree / "bin/oxccl", "--version"], text=True).split()[1]


def glibc_needed(tree: Path) -> tuple[int, int]:
    binaries = [tree / "bin/oxccl", *tree.glob("lib/*.so*")]
    listing = subprocess.check_output(["readelf", "--version-info", *binaries], text=True)
    versions = re.findall(r"GLIBC_(\d+)\.(\d+)", listing)
    return max((int(major), int(minor)) for major, minor in versions)


def write_tarball(tree: Path, folder: Path, version: str) -> Path:
    def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = "root"
        return entry

    name = f"oxccl-{version}-linux-{platform.machine()}"
    path = folder / f"{name}.tar.gz"
    with tarfile.open(path, "w:gz") as tarball:
        tarball.add(tree, name, filter=owned_by_root)
    return path


def package_files(tree: Path) -> dict[str, tuple[int, bytes]]:
    """The tree goes in the package: in an environment's lib it could replace a vendor's file."""
    files = {"oxccl/__init__.py": (PLAIN, (HERE / "python/__init__.py").read_bytes())}
    for path in sorted(tree.rglob("*")):
        # A wheel cannot hold links, and pkg-config's flags need them.
        if path.is_file() and not path.is_symlink() and path.suffix != ".pc":
            mode = stat.S_IMODE(path.stat().st_mode)
            files[f"oxccl/{path.relative_to(tree)}"] = (mode, path.read_bytes())
    return files


def record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}\n"


def write_wheel(tree: Path, folder: Path, version: str) -> Path:
    major, minor = glibc_needed(tree)
    tag = f"py3-none-manylinux_{major}_{minor}_{platform.machine()}"
    info = f"oxccl-{version}.dist-info"
    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: oxccl\nVersion: {version}\nSummary: {SUMMARY}\n"
        "License: MIT OR Apache-2.0\n",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: oxccl\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": "[console_scripts]\noxccl = oxccl:main\n",
    }
    files = package_files(tree)
    files |= {f"{info}/{name}": (PLAIN, text.encode()) for name, text in texts.items()}
    record = "".join(record_line(name, content) for name, (_, content) in files.items())
    files[f"{info}/RECORD"] = (PLAIN, f"{record}{info}/RECORD,,\n".encode())

    path = folder / f"oxccl-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, (mode, content) in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    tree, folder = map(Path, sys.argv[1:])
    version = version_of(tree)
    print(write_tarball(tree, folder, version))
    print(write_wheel(tree, folder, version))


if __name__ == "__main__":
    main()
