"""Each dialect has a package, which translates to and from the requests of `core`."""
