"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all that need no GPU."""

import subprocess
import sys

NAMES = ["encoding", "patterns", "scaling", "baselines", "ttft", "sustained", "hiding"]
NAMES += ["grammars", "tenants", "attestation"]


def main() -> None:
    for name in sys.argv[1:] or NAMES:
        print(f"\n== {name} ==", flush=True)
        # A process each, so that none inherits another's threads or heap.
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


main()
