"""Says what a stored model is, without converting it. `description` is light, so that the API can load it."""
