"""The steps that need root. They end before anything listens on the network."""

from otro_attestation.tdx import tsm
from otro_service.boot.console import Console
from otro_service.boot.driver import start_driver
from otro_service.boot.system import GuestSystem, run
from otro_service.boot.volume import open_model


def main(console: Console) -> None:
    prepare(GuestSystem(), console)


def prepare(system: GuestSystem, console: Console) -> None:
    if system.is_rehearsal:
        console.say("This is a rehearsal: its evidence is SIMULATED, and nothing is confidential")
    else:
        console.say("Checking for TDX")
        system.require_tdx()
        configfs = system.root / "sys/kernel/config"
        run("mount", "-t", "configfs", "configfs", configfs, remedy="Build the image again.")
        console.show_evidence(boot_log=tsm.read_boot_log, quote=lambda: tsm.read_quote(bytes(64)))
    console.say("Checking the configuration")
    configuration = system.accept_configuration()
    system.accept_release()
    console.say(f"Opening the model {configuration.model.name}")
    open_model(system, configuration.model.root_hash)
    if not system.is_rehearsal:
        console.say("Starting the GPU's driver")
        start_driver(system)
