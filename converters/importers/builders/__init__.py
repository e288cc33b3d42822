"""Layers that several formats have, in the core IR. They know no format's attributes: its importer translates."""
