import asyncio
from types import SimpleNamespace

import pytest

from pointserve.errors import Busy
from pointserve_gateway.admission import (
    LARGE_COST,
    OVERLOAD_REJECTION_COUNT,
    PRIORITY_TIMEOUT_S,
    AdmissionController,
    Quota,
    estimate_upload_cost,
)
from pointserve_gateway.inference.scheduling import LargeRequestQueue

SCAN_POINT_COUNT = 120_000


@pytest.fixture
def admission():
    return AdmissionController(lambda: 300_000, max_points=16_000_000)


def admit_cloud(admission, caller, point_count=SCAN_POINT_COUNT):
    reservation = admission.reserve_capacity(caller, point_count)
    admission.update_cost(reservation, point_count, point_count)
    return reservation


def test_capacity_counts_points_not_requests(admission):
    for _ in range(10):
        admit_cloud(admission, "a", 30_000)
    with pytest.raises(Busy):
        admit_cloud(admission, "a", 30_000)
    assert admission.count_points_in_flight() == 300_000


def test_starved_caller_is_admitted_beyond_capacity(admission):
    admit_cloud(admission, "heavy"), admit_cloud(admission, "heavy")
    with pytest.raises(Busy):
        admit_cloud(admission, "heavy")
    admit_cloud(admission, "light")
    for caller in ("light", "third"):
        with pytest.raises(Busy):
            admit_cloud(admission, caller)


def test_new_caller_is_admitted_when_others_hold_one_request_each(admission):
    admit_cloud(admission, "a"), admit_cloud(admission, "b")
    assert admit_cloud(admission, "new").point_count == SCAN_POINT_COUNT


def test_maximum_size_cloud_is_admitted_beside_scan_but_not_beside_large_cloud(admission):
    with admit_cloud(admission, "a"):
        admit_cloud(admission, "b", 16_000_000)
    with pytest.raises(Busy):
        admit_cloud(admission, "c", 10_000_000)
    admit_cloud(admission, "a")


def test_large_and_small_requests_do_not_starve_each_other(admission):
    admit_cloud(admission, "a", 8_000_000), admit_cloud(admission, "b", 8_200_000)
    admission.check_capacity("a")
    with admit_cloud(admission, "a"), admit_cloud(admission, "a"), pytest.raises(Busy):
        admit_cloud(admission, "a")

    saturated_admission = AdmissionController(lambda: 300_000, 16_000_000)
    admit_cloud(saturated_admission, "a"), admit_cloud(saturated_admission, "a")
    assert admit_cloud(saturated_admission, "a", 16_000_000).is_large


def test_scan_in_verbose_format_is_not_classified_as_large():
    assert estimate_upload_cost(100 * SCAN_POINT_COUNT) <= LARGE_COST < estimate_upload_cost(50_000_000)


@pytest.mark.parametrize("caller", ["a", "b"])
def test_rejected_large_request_has_priority_until_claim_expires(admission, monkeypatch, caller):
    now = 100.0
    monkeypatch.setattr("pointserve_gateway.admission.time", SimpleNamespace(monotonic=lambda: now))

    def admit_and_release(caller, point_count):
        with admission.reserve_capacity(caller, LARGE_COST) as reservation:
            admission.update_cost(reservation, point_count, point_count)

    for does_retry in (True, False):
        with admit_cloud(admission, "a", 1_000_000), pytest.raises(Busy):
            admit_and_release(caller, 16_000_000)
        with pytest.raises(Busy):
            admit_and_release("a", 1_000_000)
        if does_retry:
            admit_and_release(caller, 16_000_000)
        else:
            now += PRIORITY_TIMEOUT_S + 1
        admit_and_release("a", 1_000_000)


def test_large_requests_start_in_order_within_slot_and_memory_limits():
    queue, running, overlaps = LargeRequestQueue(lambda: 2, max_memory=10), [], []

    async def run_request(name, memory):
        async with queue.acquire_slot(memory):
            running.append(name)
            overlaps.append("".join(running))
            await asyncio.sleep(0)
            running.remove(name)

    async def run_all():
        await asyncio.gather(*map(run_request, "abcde", (1, 1, 1, 20, 1)))

    asyncio.run(run_all())
    assert overlaps == ["a", "ab", "c", "d", "e"]


def test_large_reservations_leave_headroom_for_small_ones():
    quota = Quota(total_limit=100, per_caller_limit=100, resource_name="bytes", headroom=10)
    with quota.reserve_amount("a", 90) as add_amount:
        with pytest.raises(Busy):
            add_amount(1)
        quota.check_capacity("b", 10)


def test_increased_cost_is_checked_again(admission):
    admit_cloud(admission, "a"), admit_cloud(admission, "a")
    reservation = admission.reserve_capacity("a", 15_000)
    with pytest.raises(Busy):
        admission.update_cost(reservation, SCAN_POINT_COUNT, SCAN_POINT_COUNT)


def test_unknown_size_is_checked_as_callers_last_cost(admission):
    admit_cloud(admission, "a"), admit_cloud(admission, "a")
    with pytest.raises(Busy):
        admission.check_capacity("a")
    admission.check_capacity("a", 30_000)


def test_requests_start_concurrently_except_under_overload(admission, monkeypatch):
    now = 100.0
    monkeypatch.setattr("pointserve_gateway.admission.time", SimpleNamespace(monotonic=lambda: now))
    for _ in range(10):
        with admit_cloud(admission, "a"), admit_cloud(admission, "a"):
            now += 0.1
    with admit_cloud(admission, "a"), admit_cloud(admission, "a"):
        for _ in range(OVERLOAD_REJECTION_COUNT):
            with pytest.raises(Busy, match="full"):
                admit_cloud(admission, "a")
        now += 0.1
    with admit_cloud(admission, "a"):
        with pytest.raises(Busy, match="overloaded"):
            admit_cloud(admission, "a")
        with admission.reserve_capacity("light", SCAN_POINT_COUNT):
            pass
        now += 0.08
        with admit_cloud(admission, "a"):
            now += 0.1
    now += 1
    with admit_cloud(admission, "a"), admit_cloud(admission, "a"):
        assert admission.count_points_in_flight() == 2 * SCAN_POINT_COUNT


def test_waiting_streams_are_admitted_round_robin():
    admission, admission_order = AdmissionController(lambda: 10_000, 10_000), []

    async def run_stream(name):
        for _ in range(4):
            with await admission.wait_for_capacity("fleet", SCAN_POINT_COUNT):
                admission_order.append(name)
                await asyncio.sleep(0.001)
            await asyncio.sleep(0)

    async def run_streams():
        await asyncio.gather(*map(run_stream, "abcd"))

    asyncio.run(run_streams())
    assert "".join(admission_order) == "abcd" * 4


def test_quota_limits_each_caller_and_total():
    quota = Quota(total_limit=4, per_caller_limit=3, resource_name="calls")
    with quota.reserve_amount("a", 3) as add_amount:
        with pytest.raises(Busy):
            add_amount(1)
        with quota.reserve_amount("b", 1), pytest.raises(Busy):
            quota.check_capacity("c", 1)
    assert quota.used == 0
