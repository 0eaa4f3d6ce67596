"""The command line, configuration, and starting, watching and recording a run."""
