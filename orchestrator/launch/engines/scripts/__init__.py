"""Scripts for an engine's own interpreter, which import nothing of Twinpool's.

Python puts a script's folder first on its path, so no file here may be named after an engine.
"""
