"""Other frameworks. Each of these imports its framework only when that is in use."""
