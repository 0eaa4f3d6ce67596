"""Several learners. Rank 0 is the learner that the other roles know, and the other ranks share its updates."""
