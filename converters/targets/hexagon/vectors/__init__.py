"""What the vectorizer needs to know of HVX, and the C that its loops become."""
