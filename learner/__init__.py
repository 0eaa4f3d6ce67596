"""The role that learns: its loop, its captured update, and what feeds it."""
