"""A chat that belongs to no dialect.

A dialect translates its body to a `ChatRequest`, passes that to `prepare_chat`, and translates the
`ChatEvent`s of each choice to its own reply. Templates, images, tool choice, grammars and parsing
are all done here.
"""
