"""The layers that policies are made of."""
