"""Tools that say what compiled, whether it is right, and what it costs."""
