"""PanDA, through iDDS."""
