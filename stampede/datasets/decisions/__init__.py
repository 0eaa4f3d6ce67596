"""The decision log: what a served policy saw, did and earned."""
