"""What the four parts share."""
