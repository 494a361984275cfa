"""The core does what every dialect needs: it validates, tokenizes and runs a request."""
