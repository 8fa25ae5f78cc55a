"""JH UniScheduler."""
