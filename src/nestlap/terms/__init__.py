"""The latent terms, one module or package for each, behind the protocol in `protocol`."""
