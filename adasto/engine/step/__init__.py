"""One run, with no batching. Start reading the engine here."""
