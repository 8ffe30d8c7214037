"""From names to versions of adapters: their sources, the store, the folder and residency."""
