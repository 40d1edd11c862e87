"""From a log of messages to turns, splits and histories."""
