"""Converts, verifies a bundle, inspects and generates. No module is imported here, so the API can use a light one."""
