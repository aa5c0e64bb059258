"""Admission control: accepts or rejects each request immediately, so that no queue grows without bound."""

import asyncio
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from pointserve.errors import Busy

MIN_COST = 10_000  # points; even an empty cloud takes time
LARGE_COST = 500_000  # points; requests that cost more are admitted separately from the others
PRIORITY_TIMEOUT_S = 5.0  # for which a rejected large request has priority; longer than a client's backoff
BYTES_PER_POINT, MAX_BYTES_PER_POINT = 16, 64  # typically, and in text or with many fields
BURST_FACTOR = 1.5  # the multiple of the capacity up to which a starved caller is admitted
USAGE_DECAY_S = 3.0  # the time constant of each caller's usage
OVERLOAD_REJECTION_COUNT = 5  # within a second, for the server to count as overloaded
OVERLOAD_BACKLOG_FRACTION = 0.55  # of the capacity, that may then be unfinished work


def estimate_upload_cost(byte_count: int, get_cost: Callable[[int], int] = int) -> int:
    """Estimate a cost from the size alone. What may be a small cloud in a verbose format is not counted as large."""
    cost = get_cost(byte_count // BYTES_PER_POINT)
    return cost if get_cost(byte_count // MAX_BYTES_PER_POINT) > LARGE_COST else min(cost, LARGE_COST)


class Reservation:
    """One request's part of the capacity. Leaving the `with` block releases it."""

    def __init__(self, admission: "AdmissionController", caller: str, cost: int, point_count: int = 0) -> None:
        self.admission, self.caller, self.cost, self.point_count = admission, caller, cost, point_count
        self.requested_cost = self.recorded_cost = 0  # the latter is included in its caller's usage
        self.admitted_at = time.monotonic()

    @property
    def is_large(self) -> bool:
        return self.cost > LARGE_COST

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self.admission.release_reservation(self)


class _Usage(NamedTuple):
    """One caller's recent usage."""

    total: float = 0.0  # a decaying sum of costs
    updated_at: float = 0.0
    last_cost: int = 0


class AdmissionController:
    """Bounds the work in flight for one task. Small and large requests each have the capacity, so neither starves."""

    def __init__(self, get_capacity: Callable[[], int], max_points: int) -> None:
        self.get_capacity, self._max_points = get_capacity, max_points
        self._reservations: set[Reservation] = set()
        self._usage: dict[str, _Usage] = {}
        self._lock = threading.Lock()  # a decoder updates its reservation from a worker thread
        self._released = asyncio.Event()
        self._waiter_locks: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self._seconds_per_point = 0.0  # a running mean over finished requests
        self._rejection_times = deque([-math.inf] * OVERLOAD_REJECTION_COUNT, OVERLOAD_REJECTION_COUNT)
        # A rejected large request, for which the others must leave capacity.
        self._priority_claim: Reservation | None = None

    def count_points_in_flight(self) -> int:
        with self._lock:
            return sum(reservation.point_count for reservation in self._reservations)

    def check_capacity(self, caller: str, cost: int = 0) -> None:
        """Raise `Busy` as `reserve_capacity` would, before the body is read. A `cost` of 0 means the caller's last."""
        with self._lock:
            last_cost = self._usage.get(caller, _Usage()).last_cost
            if cost or last_cost <= LARGE_COST:  # a caller's large request must not get its small ones rejected
                self._check_arrival(caller, cost or last_cost)

    def reserve_capacity(self, caller: str, cost: int) -> Reservation:
        with self._lock:
            self._check_arrival(caller, cost)
            return self._create_reservation(caller, cost)

    async def wait_for_capacity(self, caller: str, cost: int) -> Reservation:
        """For streams, whose senders slow down or drop frames. Waiters are served in FIFO order.

        A release wakes only each caller's first waiter of each size class, so its cost does not grow with the streams.
        """
        async with self._waiter_locks.setdefault((caller, cost > LARGE_COST), asyncio.Lock()):
            while True:
                with self._lock, suppress(Busy):
                    self._check_fit(caller, cost, 0, self._reservations)
                    return self._create_reservation(caller, cost)
                with suppress(TimeoutError):
                    async with asyncio.timeout(PRIORITY_TIMEOUT_S):  # a priority claim expires without a release
                        await self._released.wait()

    def transfer_reservation(self, reservation: Reservation, cost: int) -> None:
        """Move `reservation` here from another controller, as a new arrival. After `Busy`, it holds no capacity."""
        if reservation.admission is self:
            return
        reservation.point_count = 0  # so that its short stay does not enter the other controller's mean duration
        reservation.admission.release_reservation(reservation)
        reservation.admission, reservation.recorded_cost = self, 0
        reservation.cost = reservation.requested_cost = cost
        with self._lock:
            self._check_arrival(reservation.caller, cost)
            self._reservations.add(reservation)

    def update_cost(self, reservation: Reservation, cost: int, point_count: int) -> None:
        """Replace the estimate: once the cloud's header has been read, and again once its points have."""
        with self._lock:
            others, reservation.requested_cost = self._reservations - {reservation}, cost
            has_grown = self._get_weight(cost) > self._get_weight(reservation.cost) or point_count > max(
                reservation.point_count, self.get_capacity()
            )
            if has_grown or reservation.is_large != (cost > LARGE_COST):
                self._check_fit(reservation.caller, cost, point_count, others)
            reservation.cost, reservation.point_count = cost, point_count
            if reservation.is_large and self._is_claimed_by(reservation.caller, point_count):
                self._priority_claim = None
            total, reservation.recorded_cost = (
                max(self._get_recent_usage(reservation.caller) + cost - reservation.recorded_cost, 0),
                cost,
            )
            self._usage[reservation.caller] = _Usage(total, time.monotonic(), cost)
            if len(self._usage) > 10_000:
                self._usage = {active.caller: self._usage.get(active.caller, _Usage()) for active in self._reservations}

    def release_reservation(self, reservation: Reservation) -> None:
        with self._lock:
            if reservation in self._reservations and reservation.point_count and not reservation.is_large:
                seconds_per_point = (time.monotonic() - reservation.admitted_at) / max(reservation.cost, MIN_COST)
                self._seconds_per_point += (seconds_per_point - self._seconds_per_point) / 4
            self._reservations.discard(reservation)
        self._released.set()
        self._released.clear()

    def _create_reservation(self, caller: str, cost: int) -> Reservation:
        reservation = Reservation(self, caller, cost)
        self._reservations.add(reservation)
        return reservation

    def _check_arrival(self, caller: str, cost: int) -> None:
        """Under overload, also stagger requests: starting together slows each, and adds no throughput."""
        if cost > LARGE_COST:
            self._check_fit(caller, cost, 0, self._reservations)
            return
        others = {reservation for reservation in self._reservations if not reservation.is_large}
        try:
            self._check_fit(caller, cost, 0, others)
        except Busy:
            self._rejection_times.append(time.monotonic())
            raise
        if others and self._seconds_per_point and time.monotonic() - self._rejection_times[0] < 1:
            backlog = self._get_weight(cost) + sum(map(self._estimate_remaining_cost, others))
            if backlog > OVERLOAD_BACKLOG_FRACTION * self.get_capacity() and not self._is_starved(caller, others):
                raise Busy("the server is overloaded; retry in a moment")

    def _estimate_remaining_cost(self, reservation: Reservation) -> float:
        elapsed_s = time.monotonic() - reservation.admitted_at
        return max(self._get_weight(reservation.cost) - elapsed_s / self._seconds_per_point, 0)

    def _get_weight(self, cost: int, capacity: int | None = None) -> int:
        """Clamp `cost` to half the capacity, so that any request can be admitted beside one other."""
        return min(max(cost, MIN_COST), max((capacity or self.get_capacity()) // 2, 1))

    def _get_recent_usage(self, caller: str) -> float:
        usage = self._usage.get(caller, _Usage())
        return usage.total * math.exp((usage.updated_at - time.monotonic()) / USAGE_DECAY_S)

    def _check_fit(self, caller: str, cost: int, point_count: int, reservations: set[Reservation]) -> None:
        """Raise `Busy` unless the request fits beside the `reservations` of its own size class."""
        is_large = cost > LARGE_COST
        others = {reservation for reservation in reservations if reservation.is_large == is_large}
        if self._priority_claim and time.monotonic() - self._priority_claim.admitted_at > PRIORITY_TIMEOUT_S:
            self._priority_claim = None
        has_priority = self._has_priority(caller, point_count, others)
        if is_large and self._priority_claim and not has_priority:
            others.add(self._priority_claim)
        capacity = self.get_capacity()
        load = self._get_weight(cost, capacity) + sum(self._get_weight(other.cost, capacity) for other in others)
        total_points = point_count + sum(reservation.point_count for reservation in others)
        fits = load <= capacity or (load <= BURST_FACTOR * capacity and self._is_starved(caller, others))
        if others and not (fits and total_points <= self._max_points + capacity):
            if is_large and has_priority:
                reserved_points = (
                    self._priority_claim.point_count
                    if self._priority_claim and self._priority_claim.caller == caller
                    else 0
                )
                self._priority_claim = Reservation(self, caller, cost, point_count or reserved_points)
            size_class = "large clouds" if is_large else "clouds"
            raise Busy(f"the server is full, with {len(others)} {size_class} in flight; retry in a moment")

    def _has_priority(self, caller: str, point_count: int, others: set[Reservation]) -> bool:
        """A caller with a request in flight cannot claim priority over one with none."""
        if self._priority_claim is None or self._is_claimed_by(caller, point_count):
            return True
        holders = {reservation.caller for reservation in others}
        return self._priority_claim.caller in holders and caller not in holders

    def _is_claimed_by(self, caller: str, point_count: int) -> bool:
        """`point_count` is 0 until a header is read. A smaller cloud from the same caller is another request."""
        claim = self._priority_claim
        return claim is not None and claim.caller == caller and not 0 < point_count < claim.point_count

    def _is_starved(self, caller: str, others: set[Reservation]) -> bool:
        """Return whether `caller` has nothing in flight, while another has several requests or twice its usage."""
        holders = Counter(reservation.caller for reservation in others)
        caller_usage = self._get_recent_usage(caller)
        return caller not in holders and any(
            count > 1 or self._get_recent_usage(holder) > 2 * caller_usage for holder, count in holders.items()
        )


class Quota:
    """Limits a resource that callers hold, such as open calls or buffered bytes, in total and per caller."""

    def __init__(self, total_limit: int, per_caller_limit: int, resource_name: str, headroom: int = 0) -> None:
        """A reservation larger than `headroom` must leave that much free, for smaller ones."""
        self.total_limit, self.per_caller_limit = total_limit, per_caller_limit
        self.resource_name, self.headroom = resource_name, headroom
        self.used = 0
        self._amount_by_caller: Counter[str] = Counter()

    def check_capacity(self, caller: str, amount: int, reserved_amount: int = 0) -> None:
        amount += self.headroom if reserved_amount + amount > self.headroom else 0
        if self.used + amount > self.total_limit or self._amount_by_caller[caller] + amount > self.per_caller_limit:
            raise Busy(f"the server is full: too many {self.resource_name}; retry in a moment")

    @contextmanager
    def reserve_amount(self, caller: str, amount: int = 0) -> Iterator[Callable[..., None]]:
        """Yield a function that grows the reservation. Its `force` skips the check, for memory already allocated."""
        reserved_amount = 0

        def add_amount(increment: int, force: bool = False) -> None:
            nonlocal reserved_amount
            if not force:
                self.check_capacity(caller, increment, reserved_amount)
            reserved_amount, self.used = reserved_amount + increment, self.used + increment
            self._amount_by_caller[caller] += increment

        add_amount(amount)
        try:
            yield add_amount
        finally:
            add_amount(-reserved_amount, force=True)
            if not self._amount_by_caller[caller]:
                del self._amount_by_caller[caller]
