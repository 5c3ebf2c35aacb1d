"""Runs in the h100 root for test_h100_engine.py, and prints its findings as the last line."""

import asyncio
import ctypes
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

SHARED = Path(__file__).parent
KERNEL = """
#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>
#include <cuda_fp8.h>
#include <nvrtc.h>
__global__ void narrow(__nv_fp8_e4m3* out, const float* in) { *out = __nv_fp8_e4m3(*in); }
extern "C" int versions() {
    int nvrtc = 0, minor = 0, cublas = 0;
    nvrtcVersion(&nvrtc, &minor);
    cublasGetProperty(MAJOR_VERSION, &cublas);
    return nvrtc * 10000 + cublas * 100 + cublasLtGetVersion() / 10000;
}
"""


def filter_system_calls(groups, families):
    """As systemd does for SystemCallFilter and RestrictAddressFamilies, with its own lists."""
    import errno
    import socket

    def calls(group):
        listing = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True)
        for line in map(str.strip, listing.splitlines()[1:]):
            if line and not line.startswith("#"):
                yield from calls(line) if line.startswith("@") else [line]

    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    number = lambda name: seccomp.seccomp_syscall_resolve_name(name.encode())  # noqa: E731
    allow, fail_with, equals = 0x7FFF0000, 0x50000, 4

    rules = ctypes.c_void_p(seccomp.seccomp_init(allow))
    for family in set(socket.AddressFamily) - {socket.AddressFamily[name] for name in families}:
        first_argument = (ctypes.c_uint64 * 3)(equals << 32, family, 0)
        action = fail_with | errno.EAFNOSUPPORT
        assert not seccomp.seccomp_rule_add_array(
            rules, action, number("socket"), 1, first_argument
        )
    assert not seccomp.seccomp_load(rules)

    rules = ctypes.c_void_p(seccomp.seccomp_init(fail_with | errno.EPERM))
    for call in {number(name) for group in groups for name in calls(group)}:
        assert call < 0 or not seccomp.seccomp_rule_add(rules, allow, call, 0)
    assert not seccomp.seccomp_load(rules)


def surroundings():
    import socket

    def works(action):
        try:
            action()
        except OSError:
            return False
        return True

    return {
        "user": os.getuid(),
        "read-only": bool(os.statvfs("/usr").f_flag & os.ST_RDONLY),
        "interfaces": [name for _, name in socket.if_nameindex()],
        "IPv6": works(lambda: socket.socket(socket.AF_INET6).close()),
        "filters": Path("/proc/self/status").read_text().split("Seccomp_filters:")[1].split()[0],
    }


def answer():
    """Starts as the guest does, and samples where the tiny model has no favourite."""
    sys.path += [str(SHARED), str(SHARED / "vllm_on_cpu")]
    import otro_on_cpu

    os.environ.update(otro_on_cpu.VLLM_ENVIRONMENT)
    otro_on_cpu.fit_vllm_to_a_cpu()

    from otro import SecretIds
    from otro_protocol import wire
    from otro_service.boot.known_answer import check_known_answer
    from otro_service.engines import Job
    from otro_service.startup import loaded

    async def ask(pipeline):
        biases = b"".join(wire.BIAS.pack(n, -100) for n in json.loads(sys.argv[3]))

        async def sample(seed):
            sampling = wire.Sampling(temperature=2, seed=seed, ignore_eos=True)
            job = Job(SecretIds.seal([5]), 8, b"salt", sampling, biases=biases)
            return [step.token.reveal()[0] async for step in pipeline.engine.generate(job)]

        await check_known_answer(pipeline)
        return {"unseeded": await sample(None), "seeded": await sample(1)}

    with loaded("/model", engine_name="vllm", progress=nullcontext, confidential=True) as pipeline:
        return asyncio.run(ask(pipeline))


def compile_kernels():
    """Builds and loads a kernel as FlashInfer does for FP8, and compiles one of Triton's."""
    import torch  # noqa: F401  It loads CUDA's libraries from their wheels.
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaUtils

    cuda = Path(os.environ["CUDA_HOME"])
    os.chdir(os.environ["TMPDIR"])
    Path("fp8.cu").write_text(KERNEL)
    nvcc = [cuda / "bin/nvcc", "-gencode=arch=compute_90a,code=sm_90a", "-Xcompiler=-fPIC"]
    subprocess.run([*nvcc, "-c", "fp8.cu"], check=True)
    libraries = ["-lcudart", "-lcuda", "-lnvrtc", "-lcublas", "-lcublasLt"]
    link = ["c++", "-shared", "fp8.o", f"-L{cuda}/lib64", *libraries, "-o", "fp8.so"]
    subprocess.run(link, check=True)

    @triton.jit
    def clear(out):
        tl.store(out, 0.0)

    CudaUtils()  # Triton compiles its binding to the driver with gcc.
    source = triton.compiler.ASTSource(clear, {"out": "*fp32"})
    cubin = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    return {"versions": ctypes.CDLL("./fp8.so").versions(), "triton": cubin[1:4].decode()}


if __name__ == "__main__":
    filter_system_calls(*json.loads(sys.argv[2]))
    print(json.dumps(surroundings() | globals()[sys.argv[1]]()))
