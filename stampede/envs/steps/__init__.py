"""What is read from each step: observations, measures, costs and goals, with their checks and their sums."""
