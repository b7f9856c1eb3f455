"""The state of mbarriers and of named and cluster barriers, with the events that they order."""

from collections.abc import Callable
from dataclasses import dataclass, field

from matweld.analysis.simulator.faults import Fault, Site, WarpSite
from matweld.analysis.simulator.ordering import EventCounter, Events, contains
from matweld.fusion.errors import counted

NAMED_BARRIERS = 16


def require_named_barrier(number: int, threads: int | None) -> None:
    """With no count of `threads`, it is for the whole CTA."""
    if number >= NAMED_BARRIERS or (threads is not None and (threads % 32 or not threads)):
        raise Fault(
            "barrier", f"counts {threads} threads at barrier {number}; it takes whole warps at barriers 0 to 15"
        )


@dataclass
class MBarrier:
    name: str
    count: int
    site: Site
    initialisation: int
    history: EventCounter
    phases: int = 0  # completed phases
    arrivals: int = 0
    bytes_expected: int = 0
    bytes_landed: int = 0
    expected_at: tuple[Site, ...] = ()
    in_flight: list[tuple[Site, Callable[[], None]]] = field(default_factory=list)  # copies, which land at a wait
    pending_mmas: list[Callable[[], object]] = field(default_factory=list)  # committed MMAs, run at a wait
    gathered: Events = 0
    released: Events = 0  # the events that had arrived when the last phase completed
    completions: tuple[int, ...] = ()  # the events of the last two phases
    passed_waits: dict[int, Site] = field(default_factory=dict)  # the waits that passed in this phase
    remote_store: Site | None = None  # the last st.async that signals it

    def __post_init__(self) -> None:
        if not 0 < self.count < 1 << 20:
            raise Fault("barrier", f"sets a count of {self.count}, and an mbarrier takes 1 to 2^20 - 1")

    def arrive(self, known: Events, site: Site, bytes_expected: int) -> None:
        if self.arrivals == self.count:
            text = f"is one arrival too many on {self.after(self.phases)}{self._bytes()}"
            raise Fault("barrier", text, self.site, *self.expected_at)
        self.arrivals += 1
        self.bytes_expected += bytes_expected
        if bytes_expected:
            self.expected_at += (site,)
        self._advance(known)

    def land(self, size: int, event: int) -> None:
        self.bytes_landed += size
        self._advance(1 << event)

    def passes(self, parity: int) -> bool:
        while self.phases % 2 == parity and self.in_flight:
            self.in_flight.pop(0)[1]()
        while self.phases % 2 != parity and self.pending_mmas:
            self.pending_mmas.pop(0)()
        return self.phases % 2 != parity

    def acquire(self, known: Events, site: Site) -> Events:
        """Returns the events that a wait acquires. A parity recurs, so the warp must have seen the earlier phase."""
        if self.phases > 1 and not contains(known, self.completions[0]):
            text = f"passes on {self.after(self.phases)}, but with other timing its parity passes two phases earlier"
            raise Fault("barrier", text, self.site)
        event = self.history.event()
        self.passed_waits[event] = site
        return self.released | 1 << event

    def after(self, phases: int) -> str:
        arrivals = counted(self.count, "arrival")
        return f"{self.name} after {counted(phases, 'phase')} of {arrivals} (set at line {self.site.line})"

    def shortfall(self) -> tuple[str, tuple[Site, ...]]:
        text = f"{self.after(self.phases)}, which has {self.arrivals} of them in this phase{self._bytes()}"
        return text, (self.site, *self.expected_at)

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
        for event, wait in self.passed_waits.items():
            if not contains(self.gathered, event):
                text = f"completes a phase of {self.after(self.phases)} before {wait} must have seen the one before"
                raise Fault("barrier", f"{text}; with other timing that wait never ends", self.site, wait)
        self.completions = (*self.completions[-1:], self.history.event())
        self.gathered |= 1 << self.completions[-1]
        self.released, self.phases, self.passed_waits = self.gathered, self.phases + 1, {}
        self.arrivals = self.bytes_expected = self.bytes_landed = 0
        self.expected_at = ()


@dataclass
class Generation:
    """One use of a barrier, from the first arrival to the last."""

    threads: int
    sites: dict[tuple[int, int], WarpSite] = field(default_factory=dict)  # by CTA and warp
    gathered: Events = 0
    any_vote: bool = False

    @property
    def is_over(self) -> bool:
        return 32 * len(self.sites) == self.threads


@dataclass
class ThreadBarrier:
    """A named barrier (`bar.sync`) or a cluster barrier."""

    name: str
    generation: Generation | None = None
    ends: tuple[int, int] = 0, 0  # the completion events of the previous generation and of this one

    def arrive(self, threads: int, known: Events, site: WarpSite) -> Generation:
        if self.generation is None or self.generation.is_over:
            self.generation = Generation(threads)
        generation = self.generation
        if threads != generation.threads:
            first = next(iter(generation.sites.values()))
            raise Fault("barrier", f"counts {threads} threads at {self.name}, but {first} {generation.threads}", first)
        if earlier := generation.sites.get((site.cta, site.warp)):
            raise Fault("barrier", f"arrives at {self.name} again while {earlier} is still counted", earlier)
        generation.sites[site.cta, site.warp] = site
        generation.gathered |= known
        return generation
