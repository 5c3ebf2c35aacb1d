"""Opens the files that release 1 stored. `store.py` says how they were made."""

import json
import shutil
from datetime import UTC, date, datetime
from pathlib import Path, PurePosixPath

import pytest

from otro_attestation.collateral.cache import MAX_ARCHIVE_BYTES, Archive, Cache
from otro_attestation.release import Release, Shape
from otro_attestation.signing import SignedRelease
from otro_base import files, keys
from otro_client.session.profile import Profile, load_key
from otro_images.erofs import write_erofs
from otro_images.model import PackedModel
from otro_images.verity import append_hash_tree
from otro_protocol.configuration import Configuration
from otro_protocol.tenants import SignedTenants
from otro_provisioning.host.machines import Machines
from otro_provisioning.host.messages import KeeperSettings
from otro_provisioning.inventory import Inventory
from tests.onboarding.site import otro

AT = datetime(2026, 12, 1, tzinfo=UTC)


@pytest.fixture(autouse=True)
def _a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_1"), tmp_path / "stored"))


def stored(name):
    return json.loads(Path(name).read_text())


def holds(now, before):
    """Whether nothing of `before` was lost or changed."""
    if isinstance(before, dict):
        return all(name in now and holds(now[name], value) for name, value in before.items())
    if isinstance(before, list):
        return len(now) == len(before) and all(map(holds, now, before))
    return now == before


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Profile, "tenant/profile.json"),
        (Configuration, "configuration.json"),
        (Release, "release.json"),
        (Shape, "shape.json"),
        (PackedModel, "model.img.json"),
        (Archive, "collateral.json"),
        (KeeperSettings, "host/keeper.json"),
    ],
)
def test_a_document_opens_whole(kind, name):
    assert holds(json.loads(files.load(kind, Path(name)).to_bytes()), stored(name))


def test_a_configuration_is_written_to_the_same_bytes():
    """Its hash is measured, and release 1's guests and clients refuse a field more."""
    path = Path("configuration.json")
    assert files.load(Configuration, path).to_bytes() == path.read_bytes()


def test_the_tenants_and_both_keys():
    operator = bytes.fromhex(keys.public(keys.load(Path("operator.key"), "")))
    assert operator.hex() == stored("configuration.json")["operator_key"]
    signed = files.load(SignedTenants, Path("tenants.signed.json")).open(operator)
    (acme,) = signed.tenants.values()
    assert (signed.serial, acme.concurrent_answers) == (7, 4)
    assert acme.keys == (keys.public(load_key(Path("tenant"))),)

    otro("tenants", "add", "beta", "b" * 64)
    otro("tenants", "apply", "--sign-only")
    signed = files.load(SignedTenants, Path("tenants.signed.json")).open(operator)
    assert (signed.serial, [*signed.tenants], signed.tenants["acme"]) == (8, ["acme", "beta"], acme)


def test_saved_evidence_passes_under_the_stored_policy():
    options = "--policy", "policy.toml", "--at", AT.isoformat(), "--json"
    verdict = json.loads(otro("evidence", "bundle", "evidence.json", *options).stdout)
    profile, release = Profile.load(Path("tenant")), SignedRelease.load(Path("release.json"))
    assert verdict["verified"]
    assert profile.policy().releases == (verdict["release_digest"],) == (release.digest,)
    assert profile.model == verdict["model_root_hash"]
    signer = keys.public(keys.load(Path("signer.pem"), ""))
    assert release.signers() == [*profile.policy().signers] == [signer]


def test_a_collateral_archive_is_adopted():
    (entry,) = files.load(Archive, Path("collateral.json"), MAX_ARCHIVE_BYTES).entries
    (cache := Cache(Path("cache"))).adopt(entry, AT)
    assert cache.get(entry.sample, AT) == entry.collateral


def test_a_model_packs_to_the_same_root_hash():
    packed = files.load(PackedModel, Path("model.img.json"))
    with (volume := Path("model.img")).open("wb") as image:
        write_erofs({PurePosixPath(name): Path("model", name) for name in packed.files}, image)
    assert append_hash_tree(volume).root_hash == packed.root_hash


def test_a_hosts_replica_and_usage():
    machines = Machines(Path("host"), "qemu:///session")
    assert machines.names() == ["gpu1-17"]
    record = machines.record("gpu1-17")
    assert record.is_admitted
    assert holds(json.loads(record.to_bytes()), stored("host/replicas/gpu1-17.json"))
    used = {key: counts["completion_tokens"] for key, counts in machines.ledger.by_day().items()}
    assert used == {(date(2026, 12, 1), "acme"): 200, (date(2026, 12, 2), "acme"): 100 + 400}


def test_an_inventory():
    inventory = Inventory.load(Path("fleet.yml"))
    assert [(replica.name, replica.tenant_url) for replica in inventory.replicas] == [
        ("gpu1-17", "https://192.0.2.11:20046"),
        ("gpu1-ca", "https://192.0.2.11:20404"),
    ]
    settings = inventory.settings
    assert (settings.offline, settings.drain_seconds, settings.tokenizer.cores) == (True, 300, 2)
    assert inventory.balancers["lb1"].port == 443
