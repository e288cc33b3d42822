"""One source to one verified bundle. The pipeline does that for a whole model, and `explain` for parts of it."""
