"""The role that learns: its loop, its captured update, and what feeds it."""

if __name__ == "learner":  # as the first release was imported; now it is `stampede.learner`
    from stampede import aliases

    aliases.install(__name__)
