"""The loader, its samplers and the cache of prepared data."""
