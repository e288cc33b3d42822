"""Builds the layers that several formats have. Each format's importer translates its own attributes for them."""
