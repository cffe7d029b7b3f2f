"""Decides which replica runs which request."""

from collections import deque
from dataclasses import dataclass, field

from loopserve.replicas.group import Group, Member
from loopserve.replicas.messages import Order, Report
from loopserve.replicas.ticket import Ticket

_ORDERS_AHEAD = 2  # so a replica finds its next round waiting, and its device stays busy


@dataclass
class _Hand:
    """What one replica holds."""

    tickets: dict[int, Ticket] = field(default_factory=dict)
    samples: int = 0
    """Unfinished ones."""
    waiting: int = 0
    """Those that had no room, at its last report."""

    def put(self, ticket: Ticket) -> None:
        self.tickets[ticket.number] = ticket
        self.samples += ticket.unfinished

    def remove(self, number: int) -> Ticket:
        ticket = self.tickets.pop(number)
        self.samples -= ticket.unfinished
        return ticket


class Dispatcher:
    """A replica holds about two batches. The rest waits here, and goes to whichever replica has room first."""

    def __init__(self, group: Group, slots: int) -> None:
        self._group, self._slots = group, slots
        self._queue: deque[Ticket] = deque()
        self._hands = {member: _Hand() for member in group.members}

    def add(self, ticket: Ticket) -> None:
        self._queue.append(ticket)

    def advance(self) -> list[Ticket]:
        """Sends orders, waits briefly, and returns the tickets that have news."""
        self._reclaim()
        self._send()
        news: dict[Ticket, None] = {}
        for member, report in self._group.answers():
            news |= dict.fromkeys(self._settle(self._hands[member], report))
        return list(news)

    def abort(self, tickets: list[Ticket]) -> None:
        """Reports that are under way may still name these requests. They are ignored."""
        numbers = {ticket.number for ticket in tickets}
        self._queue = deque(ticket for ticket in self._queue if ticket.number not in numbers)
        for member, hand in self._hands.items():
            held = [hand.remove(number).number for number in numbers & hand.tickets.keys()]
            if not hand.tickets:
                hand.waiting = 0
            if held and member in self._group.members:
                member.call("work", Order({}, held, shares=False))

    def _reclaim(self) -> None:
        for member in self._hands.keys() - self._group.members:
            self._requeue(list(self._hands.pop(member).tickets.values()))

    def _requeue(self, tickets: list[Ticket]) -> None:
        """At the front, since results are wanted in order."""
        self._queue.extendleft(sorted(tickets, key=lambda ticket: -ticket.number))

    def _send(self) -> None:
        hands = self._hands
        dealt: dict[Member, list[Ticket]] = {member: [] for member in hands}
        while self._queue and (takers := [member for member, hand in hands.items() if self._has_room(hand)]):
            # A replica may run out of KV before it runs out of slots, so one with an empty queue goes first.
            member = min(takers, key=lambda member: (hands[member].waiting > 0, hands[member].samples))
            dealt[member].append(ticket := self._queue.popleft())
            hands[member].put(ticket)
        short = any(not hand.waiting and hand.samples < self._slots for hand in hands.values())
        for member, hand in hands.items():
            jobs = {ticket.number: (ticket.job, ticket.missing) for ticket in dealt[member]}
            while jobs or (hand.tickets and len(member.calls) < _ORDERS_AHEAD):
                member.call("work", Order(jobs, [], shares=short and hand.waiting > 0))
                jobs = {}

    def _has_room(self, hand: _Hand) -> bool:
        return hand.samples < 2 * self._slots

    def _settle(self, hand: _Hand, report: Report) -> list[Ticket]:
        news = []
        for result in report.results:
            if (ticket := hand.tickets.get(result.number)) is not None:
                hand.remove(ticket.number)
                ticket.take(result)
                if ticket.unfinished:
                    hand.put(ticket)
                news.append(ticket)
        self._requeue([hand.remove(number) for number in report.handed_back if number in hand.tickets])
        hand.waiting = report.waiting if hand.tickets else 0
        return news
