from tests.support.local_copies import model, process, stalled

__all__ = ["model", "process", "stalled"]
