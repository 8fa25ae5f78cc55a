"""What users declare, and what they get back."""
