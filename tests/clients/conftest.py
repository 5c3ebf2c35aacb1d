"""The stock clients, installed from their locks into environments of their own."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from otro_client.api_keys import new_key
from otro_client.apis.access import Access, digest
from otro_client.proxy import serving_proxy
from tests.apis.conftest import service, service_of  # noqa: F401
from tests.data import REPOSITORY
from tests.service.servers import in_thread

PROGRAMS = Path(__file__).with_name("programs")
PORT = 8000
URL, KEY = f"http://127.0.0.1:{PORT}", new_key()
UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """It also has OTRO's client, but not the tokenizer."""
    folder, uv = tmp_path_factory.mktemp("clients"), [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    install = ["pip", "install", "--python", folder, "--require-hashes"]
    subprocess.run([*uv, *install, "-r", REPOSITORY / "locks/clients.txt"], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "otro.pth").write_text(str(REPOSITORY / "attestation"))
    return folder / "bin/python"


@pytest.fixture(scope="session")
def node_project(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("npm is not installed")
    folder = tmp_path_factory.mktemp("node")
    for path in *Path(__file__).with_name("node").glob("*.json"), PROGRAMS / "vercel.mjs":
        shutil.copy(path, folder)
    quiet = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "ci", *quiet], cwd=folder, check=True)
    return folder


@pytest.fixture
def confined(service, tmp_path):  # noqa: F811
    """Runs a command that can reach nothing but the attested proxy, and gives its output."""
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this user may not make network namespaces")
    node = Path(shutil.which("node") or "/usr/bin/node")
    settings = NO_TELEMETRY | {
        "PATH": f"{node.parent}:/usr/bin:/bin",
        "HOME": str(tmp_path),
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{URL}/v1"),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], KEY),
        "ANTHROPIC_BASE_URL": URL,
    }

    def run(*command, aliases=(), **variables):
        ours, theirs = socket.socketpair()
        inside = [sys.executable, PROGRAMS / "confined.py", str(theirs.fileno()), str(PORT)]
        with ours, theirs:
            process = subprocess.Popen(
                [*UNSHARE, *inside, *command],
                cwd=tmp_path,
                env=settings | variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            theirs.close()
            (descriptor,) = socket.recv_fds(ours, 1, 1)[1]
        listener, access = socket.socket(fileno=descriptor), Access(lambda: {"app": digest(KEY)})
        with in_thread(serving_proxy(service.profile, listener, access=access, aliases=aliases)):
            try:
                output, errors = process.communicate(timeout=400)
            finally:
                process.kill()
        assert process.returncode == 0, output + errors
        return output

    return run
