"""Policies: what actors run, learners train and runs save."""
