"""The certificate authority that admits nodes to the network."""
