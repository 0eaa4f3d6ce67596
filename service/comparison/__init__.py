"""Many runs: comparing them, and sweeps."""
