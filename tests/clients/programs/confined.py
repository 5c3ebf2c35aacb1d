"""Runs a command in the new namespaces of `unshare`, where the only network is a loopback.

The test is handed a socket that listens there, and serves the proxy on it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
channel, port, *command = sys.argv[1:]

with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
# Settings for the whole machine would take the place of the defaults that are to be tested.
for folder in filter(Path.is_dir, map(Path, ["/etc/claude-code", "/etc/codex"])):
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
with (
    socket.socket(fileno=int(channel)) as test,
    socket.create_server(("127.0.0.1", int(port))) as s,
):
    socket.send_fds(test, [b"!"], [s.fileno()])
os.execvp(command[0], command)
