"""The command line, configuration, and starting, watching and recording a run."""

if __name__ == "service":  # as the first release was imported; now it is `stampede.service`
    from stampede import aliases

    aliases.install(__name__)
