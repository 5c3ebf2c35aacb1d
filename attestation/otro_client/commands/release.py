"""`otro release`: inspects and signs a release's manifest."""

from pathlib import Path
from typing import Annotated

import typer

from otro_base.reasons import Reason
from otro_client.commands.outcome import exiting_on_error

app = typer.Typer(help="Inspect and sign a release's manifest.", no_args_is_help=True)

Manifest = Annotated[Path, typer.Argument(help="The release.json file.")]


@app.command()
def show(
    manifest: Manifest,
    configuration: Annotated[
        Path | None, typer.Option(help="Also predict the RTMRs for this configuration file.")
    ] = None,
) -> None:
    """Print the digest to pin, the signers and the predicted measurements."""
    from otro_attestation.release import Release
    from otro_attestation.signing import SignedRelease
    from otro_base import files

    with exiting_on_error():
        signed = SignedRelease.load(manifest)
        release = Release.parse(signed.manifest, Reason.RELEASE_MALFORMED)
        rtmrs = {} if configuration is None else release.rtmrs(files.read(configuration))
    rehearsal = " (SIMULATED, not confidential)" if release.profile == "rehearsal" else ""
    rows = [
        ("Release", f"{release.name}, serial {release.serial}"),
        ("Profile", release.profile + rehearsal),
        ("Digest", f"sha256:{signed.digest}"),
        *(("Signed by", f"ed25519:{key}") for key in signed.signers()),
        *(("Model", root_hash.hex()) for root_hash in release.models),
        ("Command line", release.command_line),
        ("MRTD", release.mrtd[0].hex()),
    ]
    for shape in (measured.shape for measured in release.shapes):
        rows.append(("Shape", f"{shape.name}: {shape.vcpus} vCPUs, {shape.memory_mib} MiB"))
        rows += [("  ACPI", digest.hex()) for digest in shape.acpi]
        rows += [(f"  RTMR{i}", value.hex()) for i, value in enumerate(rtmrs.get(shape.name, ()))]
    for label, value in rows:
        typer.echo(f"{label:<13}{value}")


@app.command()
def keygen(path: Annotated[Path, typer.Argument(help="Where to write the private key.")]) -> None:
    """Make a release signing key, and print its public half for tenants' policies."""
    from otro_base import keys

    with exiting_on_error():
        typer.echo(f"ed25519:{keys.public(keys.create(path))}")


@app.command()
def sign(
    manifest: Manifest,
    key: Annotated[Path, typer.Option(help="An Ed25519 private key in PEM form.")],
) -> None:
    """Add a signature to MANIFEST.sig."""
    from otro_attestation.release import Release
    from otro_attestation.signing import SignatureFile, SignedRelease, signature_path
    from otro_base import files, keys

    with exiting_on_error():
        private = keys.load(key, "Make one with `otro release keygen`.")
        release = Release.parse(files.read(manifest), Reason.RELEASE_MALFORMED)
        with files.locked(path := signature_path(manifest)):
            signed = SignedRelease.load(manifest).signed_by(private)
            files.write(path, SignatureFile(signatures=signed.signatures).to_bytes())
    typer.echo(f"Signed {release.name} (sha256:{signed.digest}) in {path}.")
