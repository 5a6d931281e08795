"""What a site and a key holder do, and what they refuse."""
