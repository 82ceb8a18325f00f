"""Each transport's own behaviour, and the choice of a route between two peers."""
