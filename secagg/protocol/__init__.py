"""The manifest and the messages."""
