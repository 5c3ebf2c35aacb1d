import os
import secrets
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial

import httpx

from otro_service.boot.known_answer import ANSWER
from tests.apis.conftest import service, service_of  # noqa: F401
from tests.appliance.conftest import images, otro, run
from tests.appliance.emulator import free_port

COMPILE = """
import os, subprocess
import otro_service.engines.vllm
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def fill(pointer):
    tl.store(pointer + tl.arange(0, 32), 1.0)

source = triton.compiler.ASTSource(fill, {"pointer": "*fp32"})
assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
with open("/tmp/fill.cu", "w") as file:
    file.write("#include <Python.h>\\n#include <cub/cub.cuh>\\n__global__ void fill() {}\\n")
nvcc = os.environ["CUDA_HOME"] + "/bin/nvcc", "-arch=sm_90a", "-I/usr/include/python3.13"
subprocess.run([*nvcc, "-c", "/tmp/fill.cu", "-o", "/tmp/fill.o"], check=True)
"""


@contextmanager
def built(profile):
    """Yields the name of the image, which its container takes too."""
    name = f"otro-test-{secrets.token_hex(4)}"
    images("container", "--profile", profile, "--tag", name)
    try:
        yield name
    finally:
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)
        run("docker", "rmi", name)


def test_the_container_answers_without_privileges(site):
    port = free_port()
    (site.tiny / "model.safetensors").chmod(0o644)
    with built("rehearsal") as name:
        options = "--network=host", "--cap-drop=ALL", f"--volume={site.tiny}:/model:ro"
        serve = "serve", "--model=/model", f"--port={port}"
        run("docker", "run", "--detach", f"--name={name}", *options, name, *serve)
        request = {"model": "model", "prompt": "Hello", "max_tokens": 4, "temperature": 0}
        answer = None
        while answer is None and "true" in run("docker", "inspect", "-f{{.State.Running}}", name):
            time.sleep(2)
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{port}/v1/completions"
                answer = httpx.post(url, json=request, timeout=300, trust_env=False)
        assert answer, subprocess.run(["docker", "logs", name], capture_output=True, text=True)
        assert answer.json()["choices"][0]["text"] == ANSWER
        assert run("docker", "exec", name, "id", "-u").strip() == "900"


def test_the_h100_container_imports_the_engine_and_compiles_for_hopper(tmp_path):
    """The guest has the same files, but emulation would take too long over them."""
    (tmp_path / "check.py").write_text(COMPILE)
    with built("h100") as name:
        options = (
            "--network=none",
            "--entrypoint=python3",
            f"--volume={tmp_path}/check.py:/check.py",
        )
        run("docker", "run", f"--name={name}", *options, name, "/check.py")


def test_the_proxys_container_serves_a_team(service, tmp_path):  # noqa: F811
    name, port = f"otro-test-{secrets.token_hex(4)}", free_port()
    key = otro("api-key", "ann", "--api-keys", tmp_path / "keys.toml").strip()
    images("proxy", "--tag", name)
    try:
        options = "--network=host", "--cap-drop=ALL", "--read-only", f"--user={os.getuid()}"
        volumes = f"--volume={service.profile}:/profile:ro", f"--volume={tmp_path}:/team:ro"
        proxy = "proxy", f"--port={port}", "--api-keys=/team/keys.toml"
        run("docker", "run", "--detach", f"--name={name}", *options, *volumes, name, *proxy)
        while "Ctrl-C" not in run("docker", "logs", name):
            assert "true" in run("docker", "inspect", "-f{{.State.Running}}", name)
            time.sleep(1)
        post = partial(httpx.post, f"http://127.0.0.1:{port}/v1/responses", trust_env=False)
        service.say('{"a": 1}')
        request = {"input": "Hi", "text": {"format": {"type": "json_object"}}}
        answer = post(json=request, headers={"x-api-key": key}, timeout=120).json()
        assert answer["output"][0]["content"][0]["text"] == '{"a": 1}'
        assert post(json=request).status_code == 401
        assert "the client alone" in run("docker", "run", "--rm", name, "--version")
    finally:
        subprocess.run(["docker", "rm", "--force", name], capture_output=True)
        run("docker", "rmi", name)
