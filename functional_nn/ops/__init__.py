"""Pure functions, each with its gradient rule."""
