"""One timing of everything that a user can call."""
