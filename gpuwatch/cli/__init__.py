"""One thin file per command. Each imports what is heavy inside its function, so start-up is quick."""
