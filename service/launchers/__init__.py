"""Where the roles of a run live: each in a process of its own on Ray, or all in the caller's process."""

import os

# Ray would print a line every few seconds while an autoscaler cannot add a node. It reads this when it is imported.
os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")
