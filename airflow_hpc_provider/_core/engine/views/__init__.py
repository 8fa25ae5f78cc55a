"""What users are shown of a stage's logs."""
