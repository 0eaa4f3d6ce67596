"""What a policy is worth, from logged data alone."""
