"""From encoder features to scores and maps. Only this package knows which kinds of scorer exist."""
