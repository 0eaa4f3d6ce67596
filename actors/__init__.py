"""The roles that play and hold steps: the actor, the evaluator and the replay actor."""
