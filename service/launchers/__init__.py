"""Where the roles of a run live: each in a process of its own on Ray, or all in the caller's process."""
