"""What all of the core runs on: threads, memory, limits and counters. Knows no store or file."""

from tffs._interpreter.new_bytes import HUGE_PAGE, NewBytes
from tffs.cache.served import Served
from tffs.core.runtime.bars import bytes_bar
from tffs.core.runtime.budget import Budget
from tffs.core.runtime.buffers import byte_view, new_memory
from tffs.core.runtime.logs import log, log_to_stderr_if_asked
from tffs.core.runtime.memory import memory_per_rank
from tffs.core.runtime.metrics import Metrics, Progress, no_progress
from tffs.core.runtime.pool import Pool, Task
from tffs.core.runtime.tasks import Cancelled, LookAhead, TaskGroup
from tffs.core.runtime.tracing import Bulk, Trace
