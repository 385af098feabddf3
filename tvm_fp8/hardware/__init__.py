"""What each architecture can do, and what each number format is."""
