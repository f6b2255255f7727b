"""Going back to any step of a run: rebuilding the state before it, and taking it again under observation."""
