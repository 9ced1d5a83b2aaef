"""The summary and the remedy of each cause, and of each variant that has its own."""

from typing import Final

from poolwarden.snapshot import Cause

LEAK_REMEDY: Final = "take the connection in a `with` block, which returns it on every path."
GROWTH_ONLY_DELAYS: Final = "A larger pool only delays this."
REJECTED_REMEDY: Final = (
    "correct what the error names, such as the password, the role or the database. "
    "Waiting will not help."
)

_LISTEN_REMEDY: Final = (
    "a LISTEN subscriber needs its own connection: open one outside the pool, and share its "
    "notifications within the process."
)
_DECODING_REMEDY: Final = (
    "fetch fewer rows or columns: the time is spent decoding the result in this process. "
    "Add a LIMIT, aggregate in SQL, or read it in batches."
)
_LOGGING_REMEDY: Final = (
    "a logging handler is blocking: check what it writes to, and put it behind "
    "logging.handlers.QueueHandler."
)

# By cause, or by cause and variant.
type _Texts = dict[Cause | tuple[Cause, str], str]
SUMMARIES: Final[_Texts] = {
    "leak": "connections were taken and never returned.",
    "slow_query": "connections are held by long-running SQL.",
    ("slow_query", "statement_loop"): "connections are held by many short statements in a loop.",
    ("slow_query", "commit"): "connections are held by a slow COMMIT.",
    ("slow_query", "network"): "statements are slow because each round trip to the server is slow.",
    ("slow_query", "undelivered_result"): "the server has produced results that have not arrived.",
    "lock_wait": "connections are blocked on a database lock.",
    "held_idle": "connections are held while the application does something else.",
    "undersized": "holds are short and healthy, and there are too many of them.",
    ("undersized", "draining"): "a burst of requests has left a backlog, which is draining.",
    "deadlock": "holders are themselves waiting for a second connection.",
    ("deadlock", "thread_queue"): "every worker thread waits for a connection, and the holders "
    "need a thread to finish.",
    ("deadlock", "lock_owner"): "a lock's owner waits for a second connection, and the other "
    "holders wait for its lock.",
    "server_full": "the server refuses more connections.",
    "unreachable": "connecting to the database fails.",
    "process_stalled": "this process was stalled, so its holders could not finish.",
    ("process_stalled", "blocking_checkout"): "a blocking checkout has stopped the event loop, "
    "and the holders need the event loop to finish.",
    "unknown": "the evidence fits no known cause.",
}
REMEDIES: Final[_Texts] = {
    "slow_query": "make the statement faster (start with EXPLAIN), bound it with "
    "statement_timeout, or give it a lane of its own.",
    ("slow_query", "statement_loop"): "no single statement is slow: fetch or write the rows in "
    "one statement (a join, IN or a batch), or give this work a lane of its own.",
    ("slow_query", "commit"): "check synchronous replication, the latency of the server's disk, "
    "and deferred constraints and triggers.",
    ("slow_query", "network"): "check the network path, and any proxy, between this process and "
    "the server. Until then, use fewer statements in each transaction.",
    ("slow_query", "undelivered_result"): "check the network for packet loss or a dropped "
    "connection. If the results are large, fetch fewer rows.",
    ("slow_query", "listen"): _LISTEN_REMEDY,
    "lock_wait": "end or shorten the blocking transaction. A larger pool only adds to the queue "
    "for the lock.",
    ("lock_wait", "queued_ddl"): "cancel the waiting schema change, which is what blocks these "
    "statements. The session that it waits for can keep running. Retry it later with lock_timeout.",
    "held_idle": f"commit and release before the call, or record it in an outbox. "
    f"{GROWTH_ONLY_DELAYS}",
    ("held_idle", "no_transaction"): "release the connection before the call, and take another "
    f"after it. {GROWTH_ONLY_DELAYS}",
    ("held_idle", "stream"): "the connection is held until the streamed response ends: commit and "
    "release it before returning the stream, and take one for each query inside the stream.",
    ("held_idle", "background_task"): "the request's connection is held until its background task "
    "ends: commit and release it before the endpoint returns, and let the task take its own.",
    ("held_idle", "websocket"): "the connection is held until the WebSocket closes: commit and "
    "release it after authentication, and take one for each message.",
    ("held_idle", "listen"): _LISTEN_REMEDY,
    ("held_idle", "decoding"): _DECODING_REMEDY,
    ("held_idle", "logging"): _LOGGING_REMEDY,
    ("held_idle", "thread_queue"): "the holders are waiting for a worker thread: shorten the work "
    "that occupies the threads, or raise the thread limit.",
    "deadlock": "pass the first connection to the code that takes the second, or release it "
    "before. No pool size is safe from this.",
    ("deadlock", "thread_queue"): "use poolwarden.fastapi.session() (or connection(), "
    "transaction()), which waits before it takes a thread.",
    "server_full": "keep instances x workers x max_size under the server's limit: lower max_size, "
    "share a budget, or put PgBouncer in front.",
    "unreachable": "check the address, the network and that the server is up. "
    "The pool keeps trying.",
    "process_stalled": "check this process's CPU limit and load, swapping and garbage collection. "
    "The database is not the bottleneck, and a larger pool will not help.",
    ("process_stalled", "event_loop"): "move that call off the event loop, with asyncio.to_thread "
    "or an async library. A larger pool will not help.",
    ("process_stalled", "gil"): "move that work to another process, or run more processes with "
    "fewer threads. A larger pool will not help.",
    ("process_stalled", "blocking_checkout"): "use an async pool or engine in `async def` code, or "
    "run the blocking code in a thread (in FastAPI, declare the function with `def`).",
    ("process_stalled", "decoding"): _DECODING_REMEDY,
    ("process_stalled", "logging"): _LOGGING_REMEDY,
    "unknown": "if the timeout is shorter than a connection attempt or a typical hold, raise it. "
    "Otherwise run `poolwarden watch` during the next occurrence.",
}


def get_text(texts: _Texts, cause: Cause, variant: str | None) -> str:
    return texts.get((cause, variant or "")) or texts[cause]
