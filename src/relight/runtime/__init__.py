"""Running a model's blocks under a budget."""
