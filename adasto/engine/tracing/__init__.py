"""From a user's code to programs, which hold no data, and to their arguments."""
