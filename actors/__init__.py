"""The roles that play and hold steps: the actor, the evaluator and the replay server."""

if __name__ == "actors":  # as the first release was imported; now it is `stampede.actors`
    from stampede import aliases

    aliases.install(__name__)
