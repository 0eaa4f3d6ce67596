"""The wrappers around an environment: finding what each does, and taking out those that a policy cannot save."""
