"""What both checkpoints and datasets parse with. Their own formats are in their own packages."""
