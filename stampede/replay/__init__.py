"""What stands between the actors and the learner: a prioritized slice table, or a queue."""
