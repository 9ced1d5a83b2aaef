"""Escape analysis on bytecode: what a function does with the result of one of its calls.

Only a few stable opcodes are matched by name, and others are skipped by their stack effect. A new
opcode can therefore make a usage UNKNOWN, which costs a longer stack walk and loses no frame.
"""

import bisect
import dis
import enum
import functools
import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Final, NamedTuple

_RELEASE_METHODS: Final = {"release", "close", "putconn"}
_CONSTRUCTORS: Final = {"__enter__", "__aenter__", "__init__", "__post_init__"}
_ALIASING_METHODS: Final = {"cursor", "unwrap"}  # methods whose result keeps the checkout alive
_WRAPPERS: Final = {"cls", "closing", "aclosing", "cast", "wait_for"}  # and any class


class ResultUsage(enum.Enum):
    LOCAL = enum.auto()  # in a `with` block, or in a function that releases it
    ESCAPES = enum.auto()  # returns it, yields it, or stores it for others: a helper
    UNKNOWN = enum.auto()


class _Instruction(NamedTuple):
    offset: int
    op: str
    arg: Any
    effect: int


def is_generator(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR))


def get_result_usage(code: CodeType, offset: int) -> ResultUsage:
    """Classify the call at `offset`, or the `with` statement that is being entered there."""
    in_block = _find_with_handler(code, offset) is not None
    if in_block and not is_generator(code):
        return ResultUsage.LOCAL
    if code.co_name in _CONSTRUCTORS or _result_escapes(
        list(_iter_instructions(code)), offset, in_block=in_block
    ):
        return ResultUsage.ESCAPES
    # A generator may be a context manager, which only its caller's frame shows.
    if is_generator(code) or _RELEASE_METHODS.isdisjoint(code.co_names):
        return ResultUsage.UNKNOWN
    return ResultUsage.LOCAL


def is_inside_block(code: CodeType, entered_at: int, offset: int) -> bool:
    """Return whether `offset` is inside the `with` block of the call at `entered_at`."""
    if (handler := _find_with_handler(code, entered_at)) is None:
        return False
    table: Sequence[Any] = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for _ in table:  # follow the handlers outward, as an exception would
        entry = next((entry for entry in table if entry.start <= offset < entry.end), None)
        if entry is None:
            break
        if (offset := entry.target) == handler:
            return True
    return False


@functools.lru_cache(maxsize=256)
def _find_with_handler(code: CodeType, offset: int) -> int | None:
    """The compiler gives a block's entry and its exit the source position of its expression."""
    instructions = list(dis.get_instructions(code))
    call = instructions[bisect.bisect(instructions, offset, key=lambda i: i.offset) - 1]
    for handler, start in itertools.pairwise(instructions):
        if start.opname == "WITH_EXCEPT_START" and start.positions == call.positions:
            return handler.offset
    return None


def _iter_instructions(code: CodeType) -> Iterator[_Instruction]:
    """Yield the instructions, with superinstructions split and loads and stores normalized."""
    for i in dis.get_instructions(code):
        if moves := re.findall(r"(LOAD|STORE)_(?:FAST|DEREF|NAME|GLOBAL)", i.opname):
            names = i.argval if len(moves) > 1 else (i.argval,)
            for move, name in zip(moves, names, strict=False):
                yield _Instruction(i.offset, move, name, 1 if move == "LOAD" else -1)
            if i.opname == "LOAD_GLOBAL" and dis.stack_effect(i.opcode, i.arg) > 1:
                yield _Instruction(i.offset, "PUSH_NULL", None, 1)
        else:
            yield _Instruction(
                i.offset, i.opname, i.argval, dis.stack_effect(i.opcode, i.arg, jump=False)
            )


def _result_escapes(instructions: Sequence[_Instruction], offset: int, *, in_block: bool) -> bool:
    start = bisect.bisect(instructions, offset, key=lambda instruction: instruction.offset)
    if in_block:
        index = next(
            (n for n in range(start, len(instructions)) if _is_store(instructions[n])), None
        )
    elif instructions[start - 1].op in ("SEND", "YIELD_VALUE"):  # a coroutine is being awaited
        index = _find_consumer(instructions, _skip_await(instructions, start))
    else:
        index = _find_consumer(instructions, start)
    for _ in range(3):  # from one name to another
        if index is None or not _is_store(store := instructions[index]):
            break
        load = store.op.replace("STORE", "LOAD")
        reads = [
            n for n in range(index, len(instructions)) if instructions[n][1:3] == (load, store.arg)
        ]
        if store.op == "STORE_ATTR" and not reads:
            return True
        ends = [end for n in reads if (end := _find_consumer(instructions, n + 1)) is not None]
        index = min(ends, key=lambda end: _is_store(instructions[end]), default=None)
    return index is not None and not _is_store(instructions[index])


def _find_consumer(instructions: Sequence[_Instruction], index: int) -> int | None:
    """Return the index of the instruction that stores, returns or yields the top of the stack."""
    depth = 0
    while index < len(instructions) and depth >= 0:
        _, op, arg, effect = instructions[index]
        if op == "GET_AWAITABLE":
            index = _skip_await(instructions, index)
            continue
        if op in ("RETURN_VALUE", "YIELD_VALUE", "STORE") and not depth:
            return index
        if op == "STORE_ATTR" and depth == 1:
            return index
        if op == "LOAD_ATTR" and not depth and arg not in _ALIASING_METHODS:
            return None
        depth += effect
        if op in ("CALL", "CALL_KW") and depth < 0 and _is_wrapper_call(instructions, index):
            depth = 0
        elif op in ("BUILD_TUPLE", "BUILD_MAP"):
            depth = max(depth, 0)
        index += 1
    return None


def _is_wrapper_call(instructions: Sequence[_Instruction], call: int) -> bool:
    """Return whether the callee is a class or a wrapper, whose result keeps its arguments."""
    depth = instructions[call].effect
    for instruction in reversed(instructions[:call]):
        depth += instruction.effect
        if depth >= 0 and instruction.op in ("LOAD", "LOAD_ATTR"):
            return instruction.arg in _WRAPPERS or bool(instruction.arg.lstrip("_")[:1].isupper())
    return False


def _skip_await(instructions: Sequence[_Instruction], index: int) -> int:
    return next(
        (n + 1 for n in range(index, len(instructions)) if instructions[n].op == "END_SEND"),
        len(instructions),
    )


def _is_store(instruction: _Instruction) -> bool:
    return instruction.op in ("STORE", "STORE_ATTR")
