"""The base model on its device: loading, one packed forward pass, and sampling."""
