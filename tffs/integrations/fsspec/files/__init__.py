"""The contents of files: file objects, and reads of whole files and of slices."""
