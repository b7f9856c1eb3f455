"""The parts of a main loop that the kernel families share."""

from matweld.scheduler.mainloop import grouped as grouped  # importing a TileScheduler registers it
from matweld.scheduler.mainloop import split_k as split_k
from matweld.scheduler.mainloop import stream_k as stream_k
