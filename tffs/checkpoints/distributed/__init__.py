"""How the ranks of a job talk, and which of them writes or reads each byte."""
