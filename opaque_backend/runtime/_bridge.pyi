from collections.abc import Callable
from typing import Any

def connect(torch_library: int, island_error: type[Exception], /) -> object:
    """Finds torch's C shim in a loaded library. Returns the FFI handler of every island."""

def new_call() -> int:
    """The id of new per-call state. It can be used again, by one call at a time."""

def new_table(entries: list[tuple[str, str, int, bytes]], /) -> object:
    """For each island: op, overload, foreign handler, words. No op means it runs in Python."""

def run[Result](
    call: int,
    table: object,
    islands: list[Callable[..., None]],
    state: list[Any],
    job: Callable[[], Result],
    serves: bool,
    parked: int,
    /,
) -> Result:
    """Runs `job`, which executes a program. With `serves`, this thread runs its Python islands.
    Between islands, its OpenMP team of `parked` threads sleeps."""

def run_parked[Result](parked: int, function: Callable[[Any], Result], argument: Any, /) -> Result:
    """`function(argument)`, while this thread's OpenMP team of `parked` threads sleeps."""

def capsule(address: int, layout: bytes, owner: object = ..., /) -> object:
    """A DLPack tensor over memory that `owner`, if any, keeps alive."""

def copy(destination: int, source: int, nbytes: int, /) -> None: ...
def read_token(address: int, /) -> int: ...
