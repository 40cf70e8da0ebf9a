"""What the backends share: waits, downloads, versions and errors."""
