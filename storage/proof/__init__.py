"""What the formats' own libraries find in a file, and what a copy gives back. Comparing the two is a proof."""
