"""Everything between the file API and the plugins."""
