"""Using a trained policy: evaluating, exporting and recording it, and estimating its value from logs."""
