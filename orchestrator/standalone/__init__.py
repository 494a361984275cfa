"""`twinpool worker`: one worker group as plain processes."""
