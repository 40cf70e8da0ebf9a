"""Chooses the credentials, region and transport of each request."""
