"""Options and limits are declared here, once for every process."""
