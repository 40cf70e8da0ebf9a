"""The file's name in a path. Only a web URL has a query after the name, or escapes in it."""

from urllib.parse import quote

_WEB = ("http://", "https://")


def split_query(path: str) -> tuple[str, str]:
    """The path up to its query, and the query with its "?"."""
    if not path.startswith(_WEB):
        return path, ""
    path, mark, query = path.partition("?")
    return path, mark + query


def base_name(path: str) -> str:
    return split_query(path)[0].rpartition("/")[2]


def spelled_for(path: str, name: str) -> str:
    """A name that was read from a file, as it must be written in a path like this one."""
    return quote(name) if path.startswith(_WEB) else name
