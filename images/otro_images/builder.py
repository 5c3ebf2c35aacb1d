"""The Docker image in which everything is built, and the offline stages that run in it."""

import hashlib
import io
import lzma
import subprocess
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from otro_base.errors import ToolError
from otro_images import programs
from otro_images.lock import Package

DOCKER_REMEDY = (
    "Start Docker's daemon: sudo systemctl start docker\n"
    "If it is missing: sudo apt-get install docker.io\n"
    "If it refuses you: sudo usermod -aG docker $USER, and log in again."
)
_AR_MAGIC, _AR_HEADER = 8, 60
_WHEELS = "usr/local/lib/python3.13/dist-packages"
# What the packages' installation scripts would have made.
_LINKS = {
    "usr/bin/awk": "mawk",
    "usr/bin/cc": "gcc",
    "usr/bin/c++": "g++",
    "etc/passwd": "/usr/share/base-passwd/passwd.master",
    "etc/group": "/usr/share/base-passwd/group.master",
}
# mkosi's sandbox mounts file systems. It needs no devices and no network.
_MOUNTING = (
    *("--cap-add=SYS_ADMIN", "--security-opt=seccomp=unconfined"),
    "--security-opt=apparmor=unconfined",
)
_CONTAINER = (
    f'ENTRYPOINT ["/{_WHEELS}/bin/otro"]',
    "USER 900:900",
    f"ENV USER=otro HOME=/tmp SSL_CERT_FILE=/{_WHEELS}/certifi/cacert.pem",
)
SERVICE = (
    'CMD ["serve"]',
    "ENV HF_HUB_DISABLE_TELEMETRY=1 VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1",
    f"ENV CUDA_HOME=/{_WHEELS}/nvidia/cu13 PATH=/usr/bin:/usr/sbin:/{_WHEELS}/bin",
)
PROXY = ('CMD ["proxy"]', "ENV OTRO_PROFILE=/profile PATH=/usr/bin")


@dataclass(frozen=True)
class Builder:
    packages: Sequence[Package]
    downloads: Path
    # The Docker volume that keeps the stages' results.
    cache: str
    logs: Path

    @property
    def tag(self) -> str:
        recipe = [package.sha256 for package in self.packages], _LINKS
        digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
        return f"otro-builder:{digest[:16]}"

    def exists(self) -> bool:
        return bool(programs.run("docker", "images", "--quiet", self.tag, remedy=DOCKER_REMEDY))

    def storage(self) -> tuple[Path, bool]:
        """Docker's own folder, and whether the cache is there already."""
        query = "docker", "info", "--format={{.DockerRootDir}}"
        volumes = programs.run("docker", "volume", "ls", "--quiet", remedy=DOCKER_REMEDY).split()
        return Path(programs.run(*query, remedy=DOCKER_REMEDY).strip()), self.cache in volumes

    def create(self) -> None:
        """Unpacks the locked packages into an image, so that no base image has to be trusted."""
        draft = self.logs / "builder.tar"
        added: set[Path] = set()
        try:
            with tarfile.open(draft, "w") as image:
                for package in self.packages:
                    data = (self.downloads / package.cached).read_bytes()
                    if hashlib.sha256(data).hexdigest() != package.sha256:
                        remedy = f"Delete {self.downloads / package.sha256}, and build again."
                        raise ToolError(f"the copy of {package.name} is damaged", remedy)
                    for member, content in _wheel(data) if package.is_wheel else _deb(data):
                        # Packages share folders, and Docker takes each path only once.
                        if Path(member.name) not in added:
                            added.add(Path(member.name))
                            image.addfile(member, io.BytesIO(content))
                for name, target in _LINKS.items():
                    link = tarfile.TarInfo(name)
                    link.type, link.linkname = tarfile.SYMTYPE, target
                    image.addfile(link)
            programs.run("docker", "import", draft, self.tag, remedy=DOCKER_REMEDY)
        finally:
            draft.unlink(missing_ok=True)

    def run(
        self,
        script: str,
        result: str,
        *,
        inputs: Mapping[str, bytes],
        packages: Sequence[Package] = (),
        environment: Mapping[str, str] | None = None,
        after: Sequence[str] = (),
        output: Path | None = None,
    ) -> str:
        """Returns a hash of all that the stage depends on, for a later stage's `after`.

        Files go in by content alone, so their modes, owners and times can't reach the result.
        """
        listing = "".join(f"{p.sha256}  /downloads/{p.cached}\n" for p in packages)
        archive = _archive({**inputs, "packages": listing.encode()})
        options = [f"--env={name}={value}" for name, value in (environment or {}).items()]
        if output:
            options.append(f"--volume={output.resolve()}:/output")
        key = hashlib.sha256(" ".join([self.tag, *options, *after]).encode() + archive).hexdigest()
        command = [
            *("docker", "run", "--rm", "--interactive", "--network=none", "--hostname=builder"),
            *options,
            *(_MOUNTING if script in ("system", "proxy") else ()),
            *(f"--volume={self.downloads}:/downloads:ro", f"--volume={self.cache}:/cache"),
            *(self.tag, "sh", "-c"),
            'mkdir /inputs && tar -xC /inputs && exec flock /cache bash /inputs/stage.sh "$@"',
            *("stage", script, result, key, *after),
        ]
        log = self.logs / f"{result}.log"
        with log.open("wb") as file:
            status = subprocess.run(command, input=archive, stdout=file, stderr=file).returncode
        if status:
            last = "\n".join(log.read_text(errors="replace").splitlines()[-15:])
            raise ToolError(f"the stage '{result}' failed", f"{log} ends with:\n{last}")
        return key

    def export(self, result: str, tag: str, settings: Sequence[str]) -> None:
        """Makes a stage's result an image that runs `otro` without privileges."""
        pack = [
            *("docker", "run", "--rm", "--network=none", "--log-driver=none"),
            *(f"--volume={self.cache}:/cache:ro", self.tag, "flock", "/cache"),
            *("tar", "--create", "--sort=name", "--mtime=@0", f"--directory=/cache/{result}", "."),
        ]
        changes = [f"--change={line}" for line in (*_CONTAINER, *settings)]
        command = ["docker", "import", *changes, "-", tag]
        with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
            imported = subprocess.run(command, stdin=tar.stdout, stdout=subprocess.DEVNULL)
        if tar.returncode or imported.returncode:
            raise ToolError(f"Docker could not import {tag}", "Check its free space.")


def _archive(inputs: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in sorted(inputs.items()):
            member = tarfile.TarInfo(name)
            # Not 0, which Ninja takes for a missing file.
            member.size, member.mtime = len(content), 1
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _deb(data: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    """A .deb is an ar archive whose third member holds the files."""
    end = _AR_MAGIC
    for _ in range(3):
        start = end + end % 2 + _AR_HEADER
        end = start + int(data[start - 12 : start - 2])
    with tarfile.open(fileobj=io.BytesIO(lzma.decompress(data[start:end]))) as files:
        for member in files:
            content = files.extractfile(member) if member.isreg() else None
            yield member, content.read() if content else b""


def _wheel(data: bytes) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    with zipfile.ZipFile(io.BytesIO(data)) as wheel:
        for entry in wheel.infolist():
            if not entry.is_dir():
                _, is_script, script = entry.filename.partition(".data/scripts/")
                path = f"usr/local/bin/{script}" if is_script else f"{_WHEELS}/{entry.filename}"
                member = tarfile.TarInfo(path)
                member.size, member.mode = entry.file_size, 0o755
                yield member, wheel.read(entry)
