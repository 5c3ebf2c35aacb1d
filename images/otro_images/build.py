"""`make image`: fetches what is locked, then builds offline, stage by stage."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from rich.console import Console

from otro_attestation.release import ImageProfile, Release
from otro_base import files
from otro_images import manifest
from otro_images.builder import Builder
from otro_images.fetch import fetch
from otro_images.lock import Package, read_lock
from otro_images.settings import Settings

_NATIVE = (
    *("pyproject.toml", "LICENSE", "CMakeLists.txt", "otro/native/**/CMakeLists.txt"),
    *("otro/native/**/*.cpp", "otro/native/**/*.h"),
)
_PYTHON = (
    *("otro/**/*.py", "otro/*.json", "attestation/otro_attestation/**/*.py"),
    "service/otro_service/**/*.py",
)


@dataclass(frozen=True)
class Build:
    source: Path
    settings: Settings
    profile: ImageProfile
    downloads: Path
    cache: str

    def appliance(self, output: Path) -> Release:
        """Leaves an earlier release in `output` untouched until the new one is whole."""
        shapes = manifest.read_shapes(self.source, self.settings, self.profile)
        builder = self._builder(self._contents())
        root = self._root(builder)
        output.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output, prefix=".draft-") as folder:
            draft = Path(folder)
            with _step("Writing the initrd and the root file system"):
                self._stage(builder, "appliance", "initrd/*", after=[root], output=draft)
            with _step("Hashing the root and predicting the measurements"):
                release = manifest.complete(
                    draft, self.settings, self.profile, shapes, self._contents(), builder.packages
                )
            (output / manifest.NAME).unlink(missing_ok=True)
            for name in release.artifacts:
                (draft / name).replace(output / name)
            files.write(output / manifest.NAME, release.to_bytes())
        return release

    def container(self, tag: str) -> None:
        builder = self._builder(self._lock(self.profile))
        parts = self._userland(builder)
        with _step("Importing the service into Docker"):
            self._stage(builder, "container", after=parts)
            builder.export(f"container-{self.profile}", tag)

    def _builder(self, contents: list[Package]) -> Builder:
        logs = self.source / "build/image"
        logs.mkdir(parents=True, exist_ok=True)
        builder = Builder(self._lock("builder"), self.downloads, self.cache, logs)
        needed = [] if builder.exists() else builder.packages
        fetch([*needed, *contents], self.downloads, self.settings)
        if needed:
            with _step("Unpacking the builder"):
                builder.create()
        return builder

    def _userland(self, builder: Builder) -> list[str]:
        locked = self._lock(self.profile)
        debs, wheels = [p for p in locked if not p.is_wheel], [p for p in locked if p.is_wheel]
        with _step(f"Installing {len(debs)} Debian packages with mkosi"):
            parts = [self._stage(builder, "system", "mkosi.conf", packages=debs)]
        with _step(f"Installing {len(wheels)} wheels"):
            parts.append(self._stage(builder, "wheels", packages=wheels))
        with _step("Compiling the tokenizer"):
            native = self._stage(builder, "native", "wheel.sh", source=_NATIVE, shared=True)
        with _step("Packaging OTRO"):
            source = _NATIVE + _PYTHON
            parts.append(
                self._stage(builder, "otro", "wheel.sh", source=source, after=[native], shared=True)
            )
        return parts

    def _root(self, builder: Builder) -> str:
        parts = self._userland(builder)
        with _step("Unpacking the firmware and the kernel"):
            boot = self._stage(builder, "boot", packages=self._lock("boot"), shared=True)
        if self.profile == "h100":
            with _step("Compiling NVIDIA's kernel modules"):
                driver = self._lock("driver")
                parts.append(self._stage(builder, "driver", packages=driver, after=[boot]))
        with _step("Assembling the root"):
            overlays = "root/common/**/*", f"root/{self.profile}/**/*", "copy-booted.c"
            return self._stage(builder, "root", *overlays, after=[boot, *parts])

    def _stage(
        self,
        builder: Builder,
        script: str,
        *recipe: str,
        source: tuple[str, ...] = (),
        packages: list[Package] | None = None,
        after: list[str] | None = None,
        output: Path | None = None,
        shared: bool = False,
    ) -> str:
        """A stage sees only the files that these patterns name. Both profiles use a shared one."""
        recipe = ("stage.sh", f"stages/{script}.sh", *recipe)
        return builder.run(
            script,
            script if shared else f"{script}-{self.profile}",
            inputs=_read(self.source / "images/recipe", recipe) | _read(self.source, source),
            packages=packages or [],
            environment={} if shared else {"PROFILE": self.profile},
            after=after or [],
            output=output,
        )

    def _contents(self) -> list[Package]:
        names = ["boot", self.profile, *(["driver"] if self.profile == "h100" else [])]
        return [package for name in names for package in self._lock(name)]

    def _lock(self, name: str) -> list[Package]:
        return read_lock(self.source / f"images/locks/{name}.txt")


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def _step(title: str) -> Iterator[None]:
    console, start = Console(stderr=True, highlight=False), monotonic()
    with console.status(title):
        yield
    console.print(f"==> {title} ({monotonic() - start:.0f} s)")
