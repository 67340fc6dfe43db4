"""What a study returns, and how it is stored."""
