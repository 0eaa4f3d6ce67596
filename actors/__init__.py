"""Everything that touches an environment: spaces, networks, policies, capture, rollouts and replay."""
