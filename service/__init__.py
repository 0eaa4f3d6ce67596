"""The command line, configuration, and starting, watching and recording a run."""

from stampede.service.terminal import print_logs

print_logs()
