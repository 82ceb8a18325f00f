"""What happens when a peer, the network, a backend or a resource limit makes a transfer fail."""
