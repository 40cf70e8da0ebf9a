"""Reads from web servers."""
