"""Tables: reading them, and their columns as features and targets."""
