import os
import secrets
import shutil

from otro_attestation.signing import SignedRelease
from tests.appliance.conftest import images, otro, run
from tests.images.test_build import edit_the_client


def test_a_tenant_reproduces_the_release_and_the_model(rehearsal, site, source):
    """From another folder, with an empty cache, another umask, time zone and file times, and
    with every file of the tenant's client changed."""
    edit_the_client(source)
    otro("model", "pack", site.tiny, "--output", source / "model.img", umask=0o077)
    shutil.copyfile(site.folder / "model.img.json", rehearsal / "model.img.json")

    cache = f"otro-test-{secrets.token_hex(4)}"
    environment = os.environ | {"OTRO_BUILD_CACHE": cache, "TZ": "Asia/Tokyo"}
    try:
        command = "reproduce", rehearsal / "release.json", "--model", "model.img"
        printed = images(*command, cwd=source, env=environment, umask=0o077)
        for rebuilt in (source / "build/reproduced").iterdir():
            run("cmp", rebuilt, rehearsal / rebuilt.name)
        with (source / "service/otro_service/boot/serve.py").open("a") as file:
            file.write("# Changed.\n")
        differences = images(*command, cwd=source, env=environment, status=1)
    finally:
        run("docker", "volume", "rm", "--force", cache)
    assert SignedRelease.load(rehearsal / "release.json").digest in printed
    assert site.root_hash in printed
    assert "otro_service/boot/serve.py differs" in differences
    assert "otro_service/boot/prepare.py" not in differences
