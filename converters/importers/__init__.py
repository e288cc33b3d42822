"""Source formats. Each reads a model into the core IR, and knows the runtime that the model belongs to."""
