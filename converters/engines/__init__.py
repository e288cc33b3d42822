"""Everything that runs a model or calls an outside tool: the sources' runtimes and the targets' engines."""
