"""Running a plan: starting its roles, keeping them at work, replacing them and stopping them."""
