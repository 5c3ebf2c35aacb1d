"""Compiles the grammars' kernels for an H100, with the arguments of a real call. Needs no GPU."""

from collections import defaultdict

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from otro_protocol import automaton
from otro_service.grammars import kernel as grammar_kernel
from otro_service.grammars.walk import Vocabulary


def compile_in_place_of_launching(kernel):
    def launch(*arguments):
        *types, _ = map(mangle_type, arguments)
        signature = dict(zip(kernel.arg_names, [*types, "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernel, signature, {"size": arguments[-1]})
        binary = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
        print(kernel.__name__, binary[1:4].decode())

    setattr(grammar_kernel, kernel.__name__, defaultdict(lambda: launch))


if __name__ == "__main__":
    compile_in_place_of_launching(grammar_kernel._advance)
    compile_in_place_of_launching(grammar_kernel._mask)
    grammars = grammar_kernel.Grammars(Vocabulary([(automaton.END,), b"ab"], "cpu"), 1)
    first = np.zeros(1, np.int32)
    grammars.restrict(torch.zeros(1, 2), torch.from_numpy(first), first, first, first)
