"""A team's own Python environments, for libraries that must not meet Heldout's."""
