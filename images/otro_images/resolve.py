"""Writes the locks: apt chooses the Debian packages, and uv the wheels."""

import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from otro_base import files
from otro_base.errors import UsageError
from otro_images import programs
from otro_images.lock import Archive, Package, write_lock
from otro_images.mirrors import mirror
from otro_images.settings import Settings

_SUITE = "trixie"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Debian 13's Python and glibc.
PYTHON, GLIBC = "3.13", 40

_BUILDER = (
    *("mkosi", "apt", "apt-utils", "erofs-utils", "cpio", "kmod", "xz-utils", "zstd", "systemd"),
    *("g++", "make", "python3-dev", "mawk"),
)
_SYSTEM = ("systemd", "python3", "libstdc++6", "kmod", "dmsetup", "nftables", "mount", "mawk")
# Triton compiles its launchers as it runs, and nvidia-persistenced needs the RPC library.
_H100_SYSTEM = ("g++", "python3-dev", "libtirpc3t64")
_DRIVER = (
    *("firmware-nvidia-gsp", "libcuda1", "libnvidia-ml1", "libnvidia-pkcs11-openssl3"),
    *("libnvidia-ptxjitcompiler1", "libnvidia-nvvm4", "libnvidia-cfg1", "nvidia-persistenced"),
)
_FROM_DEBIAN = ("nvidia-open-kernel-dkms",)
_FROM_NVIDIA = ("nvidia-kernel-open-dkms", "libnvidia-gpucomp")


def lock_all(source: Path, settings: Settings, report: Callable[[str], None]) -> None:
    """Changes no lock unless all of them resolve."""
    with tempfile.TemporaryDirectory() as folder:
        report("Resolving Debian's packages")
        apt = Apt(Path(folder), source, settings)
        kernel = apt.dependency("linux-image-amd64", "linux-image-")
        headers = apt.dependency("linux-headers-amd64", "linux-headers-")
        kbuild = [apt.dependency(headers, prefix) for prefix in ("linux-headers-", "linux-kbuild-")]
        vendor = _FROM_NVIDIA if settings.nvidia else _FROM_DEBIAN
        locks = {
            "builder": apt.installed(*_BUILDER),
            "boot": apt.alone(kernel, "ovmf", "busybox-static"),
            "rehearsal": apt.installed(*_SYSTEM),
            "h100": apt.installed(*_SYSTEM, *_H100_SYSTEM),
            "driver": apt.alone(headers, *kbuild, "libelf1t64", *vendor, *_DRIVER),
        }
    _require_one_driver(locks["driver"])
    report("Resolving the wheels")
    project = source / "pyproject.toml"
    locks["builder"] += _wheels(source, "--group", f"{project}:build")
    # torch asks for Triton, which only a GPU can use.
    locks["rehearsal"] += _wheels(source, project, "--extra=embedded", "--no-emit-package=triton")
    locks["h100"] += _wheels(source, project, "--extra=vllm", "--extra=guest")
    for name, packages in locks.items():
        write_lock(source / f"images/locks/{name}.txt", packages)
        report(f"Locked {len(packages)} packages in images/locks/{name}.txt")


def _require_one_driver(packages: list[Package]) -> None:
    """apt takes each package's newest version, and the driver's parts refuse any but their own."""
    names = {*_DRIVER, *_FROM_DEBIAN, *_FROM_NVIDIA}
    versions = {
        p.name: re.sub(r"^\d+:|-[^-]*$", "", p.version) for p in packages if p.name in names
    }
    if len(set(versions.values())) != 1:
        listing = ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
        remedy = "Check that [nvidia] names the repository for Debian 13 on x86-64."
        raise UsageError(f"the driver's packages have different versions: {listing}", remedy)


class Apt:
    """This machine's apt, with sources, settings and state of its own. It checks signatures."""

    def __init__(self, folder: Path, source: Path, settings: Settings) -> None:
        archives: tuple[Archive, ...] = ("debian", "security")
        self._mirrors = {archive: mirror(archive, settings) for archive in archives}
        debian = f"deb [signed-by={_KEYRING}]"
        sources = [
            f"{debian} {self._mirrors['debian']} {_SUITE} main contrib non-free non-free-firmware",
            f"{debian} {self._mirrors['security']} {_SUITE}-security main",
        ]
        if settings.nvidia:
            key = files.read(source / settings.nvidia.keyring)
            # apt tells a key's format by its suffix, and NVIDIA names an armoured one .pub.
            keyring = folder / ("nvidia.asc" if b"-----BEGIN" in key else "nvidia.gpg")
            keyring.write_bytes(key)
            self._mirrors["nvidia"] = url = mirror("nvidia", settings)
            sources.append(f"deb [signed-by={keyring}] {url} ./")
        for path in ("etc/apt/apt.conf.d", "var/lib/apt/lists", "var/cache/apt/archives/partial"):
            (folder / path).mkdir(parents=True)
        (folder / "status").touch()
        (folder / "etc/apt/sources.list").write_text("\n".join([*sources, ""]))
        (folder / "apt.conf").write_text(
            f'Dir "{folder}"; Dir::State::status "{folder}/status";\n'
            'APT::Architecture "amd64"; APT::Architectures "amd64"; APT::Sandbox::User "root";\n'
            'APT::Install-Recommends "false"; Acquire::Languages "none";\n'
            'Acquire::ForceHash "SHA256";\n'
        )
        self._environment = os.environ | {"APT_CONFIG": str(folder / "apt.conf"), "LC_ALL": "C"}
        self._run("apt-get", "update", "--error-on=any")

    def installed(self, *names: str) -> list[Package]:
        """A whole system with these packages."""
        return self._packages("install", "--yes", "?essential", *names)

    def alone(self, *names: str) -> list[Package]:
        """Just these packages, to be unpacked without their dependencies or scripts."""
        return self._packages("download", *names)

    def dependency(self, name: str, prefix: str) -> str:
        listing = self._run("apt-cache", "depends", name)
        if not (found := re.search(rf"Depends: ({prefix}\S+)", listing)):
            raise UsageError(f"{name} needs no {prefix}* package", "Check Debian's mirrors.")
        return found[1]

    def _packages(self, *arguments: str) -> list[Package]:
        listing = self._run("apt-get", "--print-uris", "--quiet", *arguments)
        packages = []
        for url, file, digest in re.findall(r"^'(\S+)' (\S+) \d+ SHA256:(\w+)$", listing, re.M):
            name, version, _ = unquote(file).split("_")
            for archive, base in self._mirrors.items():
                if url.startswith(f"{base}/"):
                    path = unquote(url.removeprefix(f"{base}/").removeprefix("./"))
                    packages.append(
                        Package(
                            archive=archive, name=name, version=version, path=path, sha256=digest
                        )
                    )
        if len(packages) != len(re.findall(r"^'", listing, re.M)):
            raise UsageError("apt lists a package with no SHA-256 or mirror", "Use another mirror.")
        return packages

    def _run(self, *command: str) -> str:
        remedy = (
            "Check the mirrors and keys. For Debian 13's: apt-get install debian-archive-keyring"
        )
        return programs.run(*command, remedy=remedy, environment=self._environment)


def _wheels(source: Path, *what: str | Path) -> list[Package]:
    """The versions are those that the tests run with."""
    # vLLM caps setuptools on the guest's Python, but not on the one that locks/dev.txt is for.
    pins = re.findall(r"^(?!setuptools==)\S+==\S+", (source / "locks/dev.txt").read_text(), re.M)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        listing = programs.run(
            *(sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--format=pylock.toml"),
            *(f"--python-version={PYTHON}", f"--python-platform=x86_64-manylinux_2_{GLIBC}"),
            *("--only-binary=:all:", "--constraints", constraints.name, *what),
            remedy="Run `make lock`, which refreshes locks/dev.txt first.",
        )
    packages = []
    for entry in tomllib.loads(listing)["packages"]:
        digests = {
            wheel.get("name") or unquote(wheel["url"].rpartition("/")[2]): wheel["hashes"]["sha256"]
            for wheel in entry["wheels"]
        }
        # All of them fit. Prefer compiled code, and then code for this very Python.
        exact = f"-cp{PYTHON.replace('.', '')}-"
        best = max(digests, key=lambda file: ("x86_64" in file, exact in file, file))
        name, version = entry["name"], entry["version"]
        packages.append(
            Package(archive="python", name=name, version=version, path=best, sha256=digests[best])
        )
    return packages
