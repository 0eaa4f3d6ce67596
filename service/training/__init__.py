"""Training a policy: inspecting the task, planning the run, and starting, resuming and ending it."""
