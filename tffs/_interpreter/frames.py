"""What the stack tells of exceptions that Python does not pass to `close` or to a finalizer."""

import dis
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_POP_EXCEPT = dis.opmap["POP_EXCEPT"]

# How `except`, `except ... as name` and a `with` that suppresses let go of their exception.
_END_OF_HANDLER = re.compile(r"POP_EXCEPT((?: POP_TOP)* \w*| LOAD_CONST STORE_\w+ DELETE_\w+)$")

_NO_NEXT = ("POP_EXCEPT", "RAISE_", "RETURN_", "JUMP_FORWARD", "JUMP_BACKWARD")


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, the frame that called it, and so on."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def has_returned(frame: FrameType) -> bool:
    return _instruction(frame).startswith("RETURN_")


def is_unwinding(error: BaseException) -> bool:
    """Whether `error` is being handled by a `with` or a `finally`, and not by an `except`.

    Only their code leads to a RERAISE when nothing else goes wrong.
    """
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    code = list(dis.get_instructions(frame.f_code))
    index_of = {instruction.offset: index for index, instruction in enumerate(code)}
    pending, seen = [sum(each.offset <= frame.f_lasti for each in code)], {len(code)}
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            if code[index].opname == "RERAISE":
                return True
            if code[index].opcode in dis.hasjrel:
                pending.append(index_of[code[index].argval])
            if not code[index].opname.startswith(_NO_NEXT):
                pending.append(index + 1)
    return False


def is_freeing_exception() -> bool:
    """Whether this thread runs finalizers because a handler has ended, and freed its traceback."""
    for frame in callers(sys._getframe(1)):
        if not frame.f_code.co_exceptiontable:
            continue
        # The last few instructions, the current one, and the next.
        nearby = frame.f_code.co_code[max(frame.f_lasti - 10, 0) : frame.f_lasti + 4 : 2]
        if _POP_EXCEPT in nearby[:-1]:
            names = [dis.opname[each] for each in nearby[:-1] if each != dis.EXTENDED_ARG]
            following = dis.opname[nearby[-1]].replace("EXTENDED_ARG", "DELETE_NAME")
            if _END_OF_HANDLER.search(" ".join([*names, following])):
                return True
    return False


def after_instruction(frame: FrameType, call: Callable[[bool], None]) -> None:
    """Once `frame` has ended its current instruction, tell `call` whether that raised.

    A finalizer cannot see the error of a C function, such as `pickle.dump`, whose argument it
    frees. So this traces the thread for one step. Under a debugger, it assumes no error.
    """
    tracer = sys.gettrace()
    if tracer is None:
        frame.f_trace = tracer = _Step(frame)
        frame.f_trace_opcodes = True
        sys.settrace(tracer)
    if isinstance(tracer, _Step):
        tracer.calls.append(call)
    else:
        call(False)


class _Step:
    """A trace function that removes itself as soon as `frame` goes on."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self.calls: list[Callable[[bool], None]] = []

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":  # A C function that calls Python again, as `map` does, has not failed.
            if frame.f_back is not self._frame or frame.f_code.co_name == "__del__":
                return
            raised = False
        elif event == "exception":
            raised = not issubclass(argument[0], StopIteration | StopAsyncIteration)
        elif event == "return":
            raised = not _instruction(frame).startswith(("RETURN_", "YIELD_", "RESUME"))
        else:
            raised = _instruction(frame) == "PUSH_EXC_INFO"
        sys.settrace(None)
        self._frame.f_trace, self._frame.f_trace_opcodes = None, False
        for call in self.calls:
            call(raised)


def _instruction(frame: FrameType) -> str:
    code = frame.f_code.co_code  # Cython's frames may have none.
    return dis.opname[code[frame.f_lasti]] if code else ""
