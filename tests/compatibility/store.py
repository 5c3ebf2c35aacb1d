"""Wrote the folder `release_1`. Run it in an empty folder, with the Python of commit 9ce9588.

The keys that it makes protect nothing, and the evidence is simulated.
"""

import hashlib
import inspect
import json
import pkgutil
import re
from datetime import UTC, date, datetime
from importlib import import_module
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from otro_attestation.cli import app
from otro_attestation.client.changes import summary
from otro_attestation.client.profile import Profile
from otro_attestation.configuration import Configuration, Model
from typer.testing import CliRunner

from otro_attestation import guest, keys, simulator
from otro_attestation.bundle import Record
from otro_attestation.collateral.cache import Archive, Entry
from otro_attestation.policy import Policy
from otro_attestation.signing import SignedRelease
from otro_attestation.verify import verify
from otro_images.erofs import write_erofs
from otro_images.model import PackedModel
from otro_images.verity import append_hash_tree
from otro_provisioning.host import messages
from otro_provisioning.ledger import Ledger

AT = datetime(2026, 12, 1, tzinfo=UTC)
PACKAGES = [
    "otro",
    "otro_attestation",
    "otro_service",
    "otro_images",
    "otro_provisioning",
    "otro_audit",
]
# Its docs name these, though they have no __all__.
DOCUMENTED = ["otro_attestation.errors", "otro_attestation.wire"]
INVENTORY = """\
all:
  vars:
    ansible_user: ops
    otro_url: https://llm.example.com:8443
    otro_model_name: Qwen3-8B
    otro_offline: true
    otro_drain_seconds: 300
    otro_tokenizer: {memory_mb: 256, cores: 2}
  children:
    otro_hosts:
      hosts:
        gpu1: {ansible_host: 192.0.2.11, otro_gpus: ["0000:17:00.0", "0000:ca:00.0"]}
    otro_balancers:
      hosts:
        lb1: {ansible_host: 192.0.2.5, otro_port: 443}
"""


def otro(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.strip()


def write(name, data):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())


def store_model():
    write("model/config.json", '{"vocab_size": 1}\n')
    write("model/additional_chat_templates/tool_use.jinja", "{{ messages }}\n")
    paths = sorted(path for path in Path("model").rglob("*") if path.is_file())
    chosen = {PurePosixPath(path.relative_to("model")): path for path in paths}
    with TemporaryDirectory() as folder:
        with (volume := Path(folder, "model.img")).open("wb") as image:
            write_erofs(chosen, image)
        root_hash = append_hash_tree(volume).root_hash
    hashes = {str(name): hashlib.sha256(p.read_bytes()).digest() for name, p in chosen.items()}
    write("model.img.json", PackedModel(root_hash=root_hash, files=hashes).to_bytes())
    return Model(name="Qwen3-8B", root_hash=root_hash)


def store_files():
    operator_key = bytes.fromhex(otro("tenants", "init").removeprefix("ed25519:"))
    otro("tenants", "add", "acme", otro("keygen", "--profile", "tenant"), "--concurrent-answers=4")
    otro("tenants", "apply", "--sign-only", "--serial=7")

    model = store_model()
    configuration = Configuration(model=model, operator_key=operator_key, context_length=4096)
    write("configuration.json", settings := configuration.to_bytes())
    source, release = simulator.rehearsal(settings, serial=3)
    write("release.json", release.manifest)
    write("shape.json", simulator.SHAPE.to_bytes())
    signer = otro("release", "keygen", "signer.pem")
    otro("release", "sign", "release.json", "--key", "signer.pem")
    release = SignedRelease.load(Path("release.json"))
    assert keys.public(keys.load(Path("signer.pem"), "")) in release.signers()

    otro("policy", "init")
    policy = Path("policy.toml").read_text()
    trust = {
        "signers": f'["{signer}"]',
        "models": f'["{model.root_hash.hex()}"]',
    }
    for name, value in trust.items():
        policy, count = re.subn(f"(?m)^(# )?{name} = .*", f"{name} = {value}", policy, count=1)
        assert count, name
    write("policy.toml", f"unsafe_allow_simulated = true\n{policy}")

    collateral, binding = source.collateral(AT), {"nonce": b"n" * 32, "tls_key": b"a TLS key"}
    bundle = guest.attest(
        source,
        nonces=[binding["nonce"]],
        tls_key=binding["tls_key"],
        configuration=settings,
        release=release,
        collateral=collateral,
    ).to_bytes()
    write("evidence.json", Record(bundle=bundle, **binding).to_bytes())
    entry = Entry(sample=guest.take_sample(source), collateral=collateral)
    write("collateral.json", Archive(entries=(entry,)).to_bytes())
    verified = verify(bundle, policy=Policy.load(Path("policy.toml")), at=AT, **binding)
    Profile(
        url="https://llm.example.com:8443",
        policy_file=Path("policy.toml"),
        releases=(release.digest,),
        model=model.root_hash.hex(),
        seen=summary(verified),
    ).save(Path("tenant"))

    write("fleet.yml", INVENTORY)
    revision = messages.Revision(
        host="gpu1",
        replica="gpu1-17",
        xml="<domain/>",
        files=("a" * 64,),
        release=verified.release.name,
        release_digest=release.digest,
        configuration=configuration,
        simulated=True,
        tenant_url="https://192.0.2.11:20046",
        operator_url="http://192.0.2.11:20047",
    )
    write("host/replicas/gpu1-17.json", messages.Record(current=revision, good=revision).to_bytes())
    keeper = messages.KeeperSettings(
        operator_key=operator_key, peers=(revision.operator_url,), boot_seconds=1800, vendors=None
    )
    write("host/keeper.json", keeper.to_bytes())
    Ledger(Path("host/usage.sqlite")).merge(
        [
            ("boot-a", "acme", str(date(2026, 12, 1)), 2, 20, 200, 2000),
            ("boot-a", "acme", str(date(2026, 12, 2)), 3, 30, 300, 3000),
            ("boot-b", "acme", str(date(2026, 12, 2)), 4, 40, 400, 4000),
        ]
    )


def parameters(value):
    try:
        return [*inspect.signature(value).parameters]
    except (TypeError, ValueError):
        return []


def ours(value):
    return (getattr(value, "__module__", None) or "").startswith("otro")


def store_interface():
    """Each public name with its parameters, and every class of error."""
    names, errors = {}, []
    for package in map(import_module, PACKAGES):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        paths = [m.name for m in found if not re.search(r"\._|vllm|nvml|embedded|sampler", m.name)]
        for module in [package, *map(import_module, paths)]:
            path = module.__name__
            own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == path]
            own = [name for name in own if name[0] != "_"]
            for name in own:
                if inspect.isclass(kind := getattr(module, name)) and issubclass(kind, Exception):
                    errors.append(f"{path}:{name}")
            for name in getattr(module, "__all__", own if path in DOCUMENTED else []):
                value = getattr(module, name)
                names[f"{path}:{name}"] = parameters(value)
                for base in filter(ours, value.__mro__ if inspect.isclass(value) else ()):
                    for member in vars(base):
                        if not re.match("_|model_", member) and hasattr(value, member):
                            names[f"{path}:{name}.{member}"] = parameters(getattr(value, member))
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(p)}" for name, p in sorted(names.items())
    )
    write(
        "interface.json",
        f'{{"errors": {json.dumps(errors, indent=1)},\n"names": {{\n{lines}\n}}}}\n',
    )


if __name__ == "__main__":
    store_files()
    store_interface()
