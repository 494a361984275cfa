"""The rendezvous service, the room protocol and the transports that move KV."""
