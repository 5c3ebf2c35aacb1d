"""What a deployment ships: a release, a model and the configuration that names it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import jinja2
from pydantic import ConfigDict

from otro_attestation.release import Release
from otro_attestation.signing import signature_path
from otro_base import files
from otro_base.errors import UsageError
from otro_base.schema import Bytes32, Document
from otro_protocol.configuration import Configuration, Model
from otro_provisioning.host import store
from otro_provisioning.host.messages import Revision
from otro_provisioning.inventory import Inventory, Replica, Settings, VmShape

_BOOT_FILES = ("firmware.fd", "kernel", "initrd", "root.img")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class _ModelDescription(Document):
    model_config = ConfigDict(extra="ignore")

    root_hash: Bytes32
    files: Mapping[str, Bytes32] | None = None


@dataclass(frozen=True)
class Item:
    source: Path
    # The name on a host, which changes with the content.
    stored: str
    # None for the model, whose name begins with its root hash.
    sha256: str | None
    # Of a model, only if `otro model pack` laid it out.
    is_checkable: bool = True

    @property
    def is_model(self) -> bool:
        return self.sha256 is None

    @property
    def size(self) -> int:
        return self.source.stat().st_size

    @property
    def remedy(self) -> str:
        if self.is_model:
            return "It does not have its root hash. Pack it again with `otro model pack`."
        return f"{self.source.name} is not the one in release.json. Run `make image`."


def read_release(dist: Path) -> Release:
    if not (dist / "release.json").exists():
        raise UsageError(f"{dist} holds no release", "Build one with `make image`.")
    return files.load(Release, dist / "release.json")


@dataclass(frozen=True)
class Shipment:
    release: Release
    digest: str
    configuration: Configuration
    items: Mapping[str, Item]

    @classmethod
    def gather(cls, dist: Path, settings: Settings, operator_key: bytes, scratch: Path) -> Self:
        release, volume = read_release(dist), settings.model_volume
        if not volume.exists():
            raise UsageError(f"there is no model at {volume}", "Pack one with `otro model pack`.")
        description = files.load(_ModelDescription, Path(f"{volume}.json"))
        root_hash = description.root_hash
        configuration = Configuration(
            model=Model(name=settings.model_name, root_hash=root_hash),
            operator_key=operator_key,
            minimum_tenants_version=settings.minimum_tenants_version,
            context_length=settings.context_length,
            tokenizer=settings.tokenizer,
        )
        files.write(scratch / "configuration.json", configuration.to_bytes())

        stored, is_packed = f"{root_hash.hex()}-{store.MODEL}", description.files is not None
        items = {store.MODEL: Item(volume.resolve(), stored, None, is_packed)}
        for name in _BOOT_FILES:
            if name not in release.artifacts or not (dist / name).exists():
                raise UsageError(f"{dist} lacks {name}", "Build the release with `make image`.")
            items[name] = _item(dist / name, release.artifacts[name].hex())
        manifest = dist / "release.json"
        for path in (manifest, signature_path(manifest), scratch / "configuration.json"):
            if path.exists():
                items[path.name] = _item(path, hashlib.sha256(files.read(path)).hexdigest())
        return cls(release, str(items["release.json"].sha256), configuration, items)

    @property
    def is_rehearsal(self) -> bool:
        return self.release.profile == "rehearsal"

    def require_deployable(self, inventory: Inventory) -> None:
        if self.release.not_deployable:
            detail = f"this image can't serve: {'; '.join(self.release.not_deployable)}"
            raise UsageError(detail, "See docs/image.md, and `otro fleet record-shape`.")
        listed = {(m.shape.name, m.shape.memory_mib, m.shape.vcpus) for m in self.release.shapes}
        for name, host in () if self.is_rehearsal else inventory.hosts.items():
            shape = inventory.settings.shapes[host.shape]
            if (host.shape, shape.memory_gib << 10, shape.vcpus) not in listed:
                raise UsageError(
                    f"the release has no record of the shape {host.shape} at this size",
                    f"On a host that you trust, record it: `otro fleet record-shape {name}`.",
                )

    def revisions(self, inventory: Inventory) -> dict[str, Revision]:
        shapes = inventory.settings.shapes
        return {r.name: self.revision(r, shapes[r.host.shape]) for r in inventory.replicas}

    def revision(self, replica: Replica, shape: VmShape) -> Revision:
        xml = _TEMPLATES.get_template("domain.xml.j2").render(
            replica=replica,
            shape=shape,
            confidential=not self.is_rehearsal,
            command_line=self.release.command_line_for(self.configuration.to_bytes()),
            paths={
                name: f"{replica.host.folder}/store/{i.stored}" for name, i in self.items.items()
            },
        )
        return Revision(
            host=replica.host_name,
            replica=replica.name,
            xml=xml,
            files=tuple(item.stored for item in self.items.values()),
            release=self.release.name,
            release_digest=self.digest,
            configuration=self.configuration,
            simulated=self.is_rehearsal,
            tenant_url=replica.tenant_url,
            operator_url=replica.operator_url,
        )

    def note_for_tenants(self, url: str) -> str:
        model = self.configuration.model
        trust = f"--release sha256:{self.digest} --model {model.root_hash.hex()}"
        if self.is_rehearsal:
            trust += " --unsafe-allow-simulated"
            caution = "This is a rehearsal. Its evidence is SIMULATED, and nothing is confidential."
        else:
            caution = (
                "Don't take these values on trust: `make reproduce` rebuilds them from the source."
            )
        return "\n".join(
            [
                f"  We serve {model.name} on OTRO {self.release.name}. See docs/tenant.md.",
                "  1. Run `otro keygen`, and send us the public key that it prints.",
                "  2. Once we have added it, run:",
                f"     otro onboard {url.rstrip('/')} {trust}",
                "  Onboarded already? Keep what you trust, and add this release and model:",
                f"     otro onboard {trust}",
                f"  {caution}",
            ]
        )


def _item(path: Path, sha256: str) -> Item:
    return Item(path.resolve(), f"{sha256}-{path.name}", sha256)
