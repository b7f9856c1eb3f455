"""The state of mbarriers and of named and cluster barriers, with the knowledge that passes through them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from matweld.analysis.simulator.faults import Fault, Site
from matweld.analysis.simulator.ordering import Events, History, contains
from matweld.fusion.errors import counted


@dataclass
class MBarrier:
    name: str
    count: int
    made: Site
    initialisation: int
    history: History
    phases: int = 0  # complete ones
    arrivals: int = 0
    bytes_expected: int = 0
    bytes_landed: int = 0
    expected_at: tuple[Site, ...] = ()
    in_flight: list[tuple[Site, Callable[[], None]]] = field(default_factory=list)  # they land when a warp waits
    owed: list[Callable[[], object]] = field(default_factory=list)  # committed MMAs, which happen when a wait passes
    gathered: Events = 0
    released: Events = 0  # what was gathered when the last phase completed
    completions: tuple[int, ...] = ()  # the events of the last two phases
    witnesses: dict[int, Site] = field(default_factory=dict)  # the waits that passed in this phase
    remote_store: Site | None = None  # the last st.async that signals it

    def arrive(self, known: Events, site: Site, bytes_expected: int) -> None:
        if self.arrivals == self.count:
            text = f"is one arrival too many on {self.after(self.phases)}{self._bytes()}"
            raise Fault("barrier", text, self.made, *self.expected_at)
        self.arrivals += 1
        self.bytes_expected += bytes_expected
        self.expected_at += (site,) * bool(bytes_expected)
        self._advance(known)

    def land(self, size: int, event: int) -> None:
        self.bytes_landed += size
        self._advance(1 << event)

    def passes(self, parity: int) -> bool:
        while self.phases % 2 == parity and self.in_flight:
            self.in_flight.pop(0)[1]()
        while self.phases % 2 != parity and self.owed:
            self.owed.pop(0)()
        return self.phases % 2 != parity

    def witness(self, known: Events, site: Site) -> Events:
        """What a passing wait learns. A parity names two phases, so the warp must know that the first is over."""
        if self.phases > 1 and not contains(known, self.completions[0]):
            text = f"passes on {self.after(self.phases)}, but with other timing its parity passes two phases earlier"
            raise Fault("barrier", text, self.made)
        event = self.history.event()
        self.witnesses[event] = site
        return self.released | 1 << event

    def after(self, phases: int) -> str:
        arrivals = counted(self.count, "arrival")
        return f"{self.name} after {counted(phases, 'phase')} of {arrivals} (set at line {self.made.line})"

    def shortfall(self) -> tuple[str, tuple[Site, ...]]:
        text = f"{self.after(self.phases)}, which has {self.arrivals} of them in this phase{self._bytes()}"
        return text, (self.made, *self.expected_at)

    def _bytes(self) -> str:
        if self.bytes_expected == self.bytes_landed:
            return ""
        where = "".join(f" (line {site.line})" for site in self.expected_at[-1:])
        return f", and expects {counted(self.bytes_expected, 'byte')}{where} where {self.bytes_landed:,} have landed"

    def _advance(self, known: Events) -> None:
        self.gathered |= known
        if self.arrivals < self.count or self.bytes_expected != self.bytes_landed:
            return
        for copy, _ in self.in_flight:
            text = f"completes a phase of {self.name} at {self.bytes_landed:,} bytes while {copy} is still in flight"
            raise Fault("barrier", f"{text}: too few bytes were expected", *self.expected_at, copy)
        for event, wait in self.witnesses.items():
            if not contains(self.gathered, event):
                text = f"completes a phase of {self.after(self.phases)} before {wait} must have seen the one before"
                raise Fault("barrier", f"{text}; with other timing that wait never ends", self.made, wait)
        self.completions = (*self.completions[-1:], self.history.event())
        self.gathered |= 1 << self.completions[-1]
        self.released, self.phases, self.witnesses = self.gathered, self.phases + 1, {}
        self.arrivals = self.bytes_expected = self.bytes_landed = 0
        self.expected_at = ()


@dataclass
class Meeting:
    """One generation of a rendezvous."""

    threads: int
    sites: dict[tuple[int, int], Site] = field(default_factory=dict)  # by CTA and warp
    gathered: Events = 0

    @property
    def is_over(self) -> bool:
        return 32 * len(self.sites) == self.threads


@dataclass
class Rendezvous:
    """A `bar` or cluster barrier."""

    name: str
    meeting: Meeting | None = None
    ends: tuple[int, int] = 0, 0  # the events of the last meeting's end and of this one's

    def arrive(self, threads: int, known: Events, site: Site) -> Meeting:
        if self.meeting is None or self.meeting.is_over:
            self.meeting = Meeting(threads)
        meeting = self.meeting
        if threads != meeting.threads:
            first = next(iter(meeting.sites.values()))
            raise Fault("barrier", f"counts {threads} threads at {self.name}, but {first} {meeting.threads}", first)
        if earlier := meeting.sites.get((site.cta, site.warp)):
            raise Fault("barrier", f"arrives at {self.name} again while {earlier} is still counted", earlier)
        meeting.sites[site.cta, site.warp] = site
        meeting.gathered |= known
        return meeting
