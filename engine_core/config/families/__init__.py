"""Each file here reads the config keys of related families, and has their registry entries."""
