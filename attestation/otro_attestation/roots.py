"""The trust anchors, pinned by the SHA-256 of their certificates. Evidence carries the rest."""

from typing import NamedTuple

from otro_attestation.certificates import Chain, fingerprint
from otro_attestation.checklist import Checklist
from otro_attestation.policy import Policy
from otro_base.errors import RefusedError
from otro_base.reasons import Reason


class Roots(NamedTuple):
    """One verification uses one set, so real and simulated evidence never mix."""

    intel: str
    nvidia_device: str
    nvidia_rim: str


VENDOR_ROOTS = Roots(
    intel="44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3",
    nvidia_device="102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48",
    nvidia_rim="12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1",
)

# Anyone can sign under these: the simulator derives their private keys from their names.
SIMULATED_ROOTS = Roots(
    intel="bc5062ada1ac66e0f753fc9239ac1079a9dd4e1126ddea75b715218a044bd57c",
    nvidia_device="c93449ce9a7f86195cae0ba90a1633de93362eb58df627db0f49f5b2e44d8762",
    nvidia_rim="1fb61caaeb0834663a06229441ccbb3b7eb4389ff1b759e4c5878f41eab6ce70",
)


def choose_roots(chain: Chain, policy: Policy, checklist: Checklist) -> Roots:
    """The vendors' roots, unless `chain` ends at a test root and the policy allows that."""
    checklist.facts["simulated"] = False
    if fingerprint(chain[-1]) not in SIMULATED_ROOTS:
        return VENDOR_ROOTS
    accept_simulated("Trust roots", "the evidence is signed by test keys", policy, checklist)
    return SIMULATED_ROOTS


def accept_simulated(component: str, why: str, policy: Policy, checklist: Checklist) -> None:
    checklist.facts["simulated"] = True
    if not policy.unsafe_allow_simulated:
        raise RefusedError(Reason.SIMULATED, why)
    checklist.waived(component, f"SIMULATED, not confidential: {why}")
