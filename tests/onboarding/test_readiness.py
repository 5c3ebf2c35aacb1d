"""A guest that every tenant would refuse leaves the balancer, and returns once that is cured."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from otro_attestation import simulator
from otro_attestation.simulator import intel, nvidia, rehearsal
from otro_service import evidence
from tests.onboarding.site import otro


def state(guest):
    answer = guest.http.get("/ready")
    return answer.json()["status"] if answer.is_success else answer.json()["error"]["code"]


def hand_in(guest, collateral):
    assert guest.http.put("/collateral", content=collateral.to_bytes()).status_code == 200


@pytest.mark.parametrize("whose", ["intel", "nvidia"])
def test_expired_collateral_fails_readiness(site, guest, whose, monkeypatch):
    source, now = rehearsal(b"")[0], datetime.now(UTC)
    collateral = source.collateral(now)
    due = collateral.expires() + timedelta(hours=24)
    if whose == "intel":
        life = min(until for _, until in collateral.intel.periods().values()) - now
        aged = source.platform.collateral(now - life + timedelta(hours=13))
        collateral, due = collateral.model_copy(update={"intel": aged}), now + timedelta(hours=13)
    hand_in(guest, collateral)

    class Clock(datetime):
        @classmethod
        def now(cls, _):
            return at

    monkeypatch.setattr(evidence, "datetime", Clock)
    at = due - timedelta(minutes=1)
    assert state(guest) == "ready"
    at = due + timedelta(minutes=1)
    assert state(guest) == "collateral_expired"
    assert site.by_hand().call("/ready", method="GET").status_code == 503
    hand_in(guest, source.collateral(at))
    assert state(guest) == "ready"


def test_collateral_that_condemns_the_machine_fails_readiness(site, guest):
    source, now = rehearsal(b"")[0], datetime.now(UTC)
    for revoked, reason in (
        ({"platform": intel.SimulatedPlatform(revoked=(intel.PCK,))}, "pck_revoked"),
        ({"device": nvidia.SimulatedGpu(revoked=(nvidia.BOOT_ROM,))}, "ocsp_revoked"),
    ):
        hand_in(guest, replace(source, **revoked).collateral(now))
        assert state(guest) == "platform_refused"
        assert reason in otro("verify", status=1).output, "a tenant still learns why"
        hand_in(guest, source.collateral(now))
        assert state(guest) == "ready"


def test_so_does_such_collateral_from_the_start(site, monkeypatch):
    def revoked(*arguments, **options):
        source, release = rehearsal(*arguments, **options)
        return replace(source, platform=intel.SimulatedPlatform(revoked=(intel.PCK,))), release

    monkeypatch.setattr(simulator, "rehearsal", revoked)
    assert state(site.boot()) == "platform_refused"
