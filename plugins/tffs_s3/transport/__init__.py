"""Two ways to make one request: `lean` for the frequent operations, and `sdk` for any."""
