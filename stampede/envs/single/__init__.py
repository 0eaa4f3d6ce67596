"""Single environments of Gymnasium or PettingZoo, played as a batch of copies in one process or in many."""
