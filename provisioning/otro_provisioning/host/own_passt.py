"""Starts passt for a libvirt that won't: Debian 12 builds it without that backend.

QEMU then listens on loopback, and passt gets a connection to it, with the options that libvirt
would have given. It ends when QEMU does. Only rehearsals come here, as TDX needs a newer libvirt.
"""

import socket
import subprocess
from collections.abc import Callable
from xml.etree import ElementTree

from otro_base.errors import ToolError

_LOOPBACK = "127.0.0.1"


def lacks_passt(refusal: ToolError) -> bool:
    return "element 'backend': 'passt'" in refusal.detail


def start_with_own_passt(xml: str, create: Callable[[str], None]) -> None:
    domain = ElementTree.fromstring(xml)
    (card,) = domain.iterfind("devices/interface")
    backend, own, forward = (next(card.iter(tag)) for tag in ("backend", "ip", "portForward"))
    ports = ",".join(f"{port.get('start')}:{port.get('to')}" for port in forward)
    options = [
        *("--address", own.attrib["address"], "--netmask", own.attrib["prefix"]),
        *("--tcp-ports", f"{forward.get('address')}/{ports}"),
    ]
    with socket.create_server((_LOOPBACK, 0)) as free:
        link = free.getsockname()[1]
    for element in (backend, own, forward):
        card.remove(element)
    card.set("type", "server")
    ElementTree.SubElement(card, "source", address=_LOOPBACK, port=str(link))
    create(ElementTree.tostring(domain, encoding="unicode"))

    remedy = "Install passt, and check that this machine has a default route."
    try:
        with socket.create_connection((_LOOPBACK, link)) as connection:
            descriptor = connection.fileno()
            command = ["passt", "--one-off", "--stderr", "--fd", str(descriptor), *options]
            result = subprocess.run(command, pass_fds=[descriptor], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(f"passt failed: {error}", remedy) from error
    if result.returncode:
        raise ToolError(f"passt failed: {result.stderr.decode(errors='replace')[-300:]}", remedy)
