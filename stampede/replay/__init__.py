"""The stores between the actors and the learner: a prioritized replay buffer, or a queue of rollouts."""
