"""The TokenSpeed engine wire, on which a frontend such as `smg` sees one engine."""
