"""Reads and conditional writes on Azure and GCS, through the clients of adlfs and gcsfs."""
