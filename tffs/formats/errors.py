"""What parsers raise. They know no paths, so their callers turn these into the public errors."""


class Damaged(ValueError):
    """The bytes break the format's rules, or one of our limits."""


class Refused(Exception):
    """The bytes are valid, but use something that we do not read."""
