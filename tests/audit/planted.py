"""Runs under the tracer: a leak of planted.c, alone or inside the audit's subject."""

import ctypes
import os
import runpy
import subprocess
import sys
from enum import IntEnum
from pathlib import Path

import otro
from otro import _core
from otro_audit.stretches import trace_requests

LIBRARY_VARIABLE = "OTRO_PLANTED"
Plant = IntEnum(
    "Plant", "NONE LOOKUP MASKED_LOOKUP SHIFTED FLIPPED LOW_BIT REPEATING FEW TABLE", start=0
)


def build(folder):
    source, library = Path(__file__).with_suffix(".c"), folder / "planted.so"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


def main():
    function = ctypes.PyDLL(os.environ[LIBRARY_VARIABLE]).plant
    read_slots = ctypes.PyDLL(_core.__file__).otro_read_slots

    def plant(which, text):
        function(int(which), text, ctypes.c_size_t(len(text)), read_slots)

    if len(sys.argv) == 1:
        trace_requests(lambda request: plant(request[0], request[1:]), [bytes(9)])

    # Short requests, the probes with a long run, and chunks each get a leak of their own.
    whole, chunks = otro.Tokenizer.encode_secret, otro.Tokenizer.encode_chunks

    def encode_secret(self, text):
        plant(Plant.MASKED_LOOKUP if len(text) == 256 else Plant.LOOKUP, text.padded)
        return whole(self, text)

    def encode_chunks(self, text, every):
        plant(Plant.REPEATING, text.padded)
        return chunks(self, text, every)

    otro.Tokenizer.encode_secret, otro.Tokenizer.encode_chunks = encode_secret, encode_chunks
    runpy.run_module("otro_audit.subjects", run_name="__main__")


if __name__ == "__main__":
    main()
