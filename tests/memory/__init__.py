"""Who owns memory and for how long, and how it is registered and pinned."""
