"""`otro-host keep` runs the keeper. `otro-host call` answers one request on standard input."""

import argparse
import logging
import sys
from pathlib import Path

from otro_base.errors import AdvisedError
from otro_provisioning.host.acpi import read_acpi
from otro_provisioning.host.keeper import Keeper, keeper_runs
from otro_provisioning.host.machines import Machines
from otro_provisioning.host.messages import Reply, Request


def answer(machines: Machines, request: Request) -> Reply:
    for name in request.retire:
        machines.retire(name)
    for revision in request.boot:
        machines.boot(revision)
    for name in request.admit:
        machines.admit(name)
    if request.prune:
        machines.prune()
    return Reply(
        machines=machines.describe(),
        keeper_runs=keeper_runs(machines.folder),
        acpi=read_acpi(machines, request.read_acpi) if request.read_acpi else None,
        console=machines.start_up_console(request.read_console) if request.read_console else "",
        usage=tuple(machines.ledger.rows()) if request.read_usage else (),
    )


def main() -> None:
    parser = argparse.ArgumentParser("otro-host", description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--libvirt", required=True)
    parser.add_argument("command", choices=["keep", "call"])
    options = parser.parse_args()
    machines = Machines(options.folder, options.libvirt)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("otro").setLevel(logging.INFO)
    try:
        if options.command == "keep":
            Keeper(machines).run()
        else:
            print(answer(machines, Request.model_validate_json(sys.stdin.read())).model_dump_json())
    except AdvisedError as error:
        raise SystemExit(f"{error.detail}. {error.remedy}") from None
