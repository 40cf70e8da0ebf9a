"""Figures as people read them."""


def format_metric(metric: str, value: float) -> str:
    """Formats a value of the named field of Sample."""
    if metric.endswith("seconds"):
        return format_seconds(value)
    if metric in ("requests", "timeouts"):
        return f"{value:,.0f}"
    if metric == "classes":
        return f"{value:.1f}"
    if metric == "error_rate":
        return f"{value:.2%}"
    mebibytes = value / 2**20
    return f"{mebibytes:.2f} MiB" if 0 < mebibytes < 10 else f"{mebibytes:,.0f} MiB"


def format_seconds(seconds: float) -> str:
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.2f} µs"
    if seconds < 0.1:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds:.2f} s"
