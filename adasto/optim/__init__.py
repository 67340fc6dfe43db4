"""Update rules and schedules, as optax transformations."""
