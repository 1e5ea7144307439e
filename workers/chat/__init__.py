"""From a conversation to a job, whichever protocol it came by."""
