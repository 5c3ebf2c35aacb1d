"""Who is admitted, and to how much."""
