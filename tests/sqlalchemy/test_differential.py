"""Random ORM and Core programs behave the same whether or not they are detached."""

import contextlib
import random

from sqlalchemy import delete, exc, func, insert, select, text, update
from sqlalchemy.orm import Session

from tests.sqlalchemy.test_multiplexing import PIN, Item, create_engine, get_snapshot

PROGRAM_COUNT = 30
OPTIONS = [
    *[{}] * 4,
    {"isolation_level": "AUTOCOMMIT"},
    {"isolation_level": "READ COMMITTED"},
    {"isolation_level": "REPEATABLE READ"},
    {"postgresql_readonly": True},
]


def run_sql(sql):
    def run(session, n):
        result = session.connection().exec_driver_sql(sql.format(n=n))
        return result.all() if result.returns_rows else result.rowcount

    return run


def set_amount(session, n):
    if item := session.get(Item, n):
        item.amount += n


def run_savepoint(session, n):
    with session.begin_nested():
        session.add(Item(id=n + 3))


def roll_back_savepoint(session, n):
    if savepoint := session.get_nested_transaction():
        savepoint.rollback()


def count_in_info(session, n):
    info = session.connection().info
    counts = info.setdefault(session.get_transaction(), [])
    counts.append(n)
    return [*counts]


def read_stream(session, n):
    return session.scalars(select(Item.id).order_by(Item.id).execution_options(yield_per=n)).all()


def insert_rows(session, n):
    return session.connection().execute(insert(Item), [{"id": n + 10}, {"id": n + 20}]).rowcount


READS = [
    lambda s, n: getattr(s.get(Item, n), "amount", None),
    lambda s, n: s.scalar(select(func.count()).select_from(Item)),
    lambda s, n: s.connection().execute(select(Item.id).where(Item.id < n)).rowcount,
    lambda s, n: [(item.id, item.amount) for item in s.scalars(select(Item).order_by(Item.id))],
    *map(run_sql, ["SHOW work_mem", "SHOW transaction_isolation", "SHOW transaction_read_only"]),
]
STEPS = [
    *READS * 4,
    *[lambda s, n: s.commit(), lambda s, n: s.rollback()] * 3,
    *(set_amount, run_savepoint, roll_back_savepoint, count_in_info, read_stream, insert_rows),
    lambda s, n: s.add(Item(id=n + 3)),
    lambda s, n: s.flush(),
    lambda s, n: s.expire_all(),
    lambda s, n: s.invalidate(),
    lambda s, n: s.begin_nested().nested,
    lambda s, n: s.connection().get_isolation_level(),
    lambda s, n: s.execute(update(Item).where(Item.id >= n).values(amount=n)).rowcount,
    lambda s, n: s.execute(delete(Item).where(Item.id == n)).rowcount,
    lambda s, n: s.scalar(select(Item.id).where(Item.id == n).with_for_update()),
    run_sql("SELECT 1 / ({n} - {n})"),
    run_sql("SET work_mem = '{n}MB'"),
    run_sql("SET LOCAL work_mem = '{n}MB'"),
    run_sql("CREATE TEMP TABLE scratch AS SELECT {n} AS n"),
    run_sql("SELECT * FROM scratch"),
]


def run_program(engine, outside, seed):
    generator, log = random.Random(seed), []
    outside.exec_driver_sql("DELETE FROM items")
    outside.exec_driver_sql("INSERT INTO items SELECT generate_series(1, 4), 0")
    bind = engine.execution_options(**generator.choice(OPTIONS))
    with contextlib.ExitStack() as stack:
        if generator.random() < 0.3:
            bind = stack.enter_context(bind.connect())
        session = stack.enter_context(Session(bind))
        for _ in range(generator.randint(3, 12)):
            step, n = generator.choice(STEPS), generator.randint(1, 5)
            # Another borrower takes the connection that was just left, and marks its session.
            with (
                engine.connect() if generator.random() < 0.4 else contextlib.nullcontext() as other
            ):
                if other is not None:
                    other.execute(PIN)
                try:
                    log.append(step(session, n))
                except exc.SQLAlchemyError as error:
                    log.append((type(error), type(getattr(error, "orig", None)), error.code))
    return log, outside.execute(text("SELECT * FROM items ORDER BY id")).all()


def test_always_detaching_changes_no_result(pg_db):
    kept = create_engine(pg_db, pool_size=3, poolwarden={"multiplex": False})
    moved = create_engine(pg_db, pool_size=3, poolwarden={"multiplex": "always"})
    with pg_db.engine(stock=True, isolation_level="AUTOCOMMIT").connect() as outside:
        for seed in range(PROGRAM_COUNT):
            assert run_program(moved, outside, seed) == run_program(kept, outside, seed), seed
    assert get_snapshot(moved).counters.detaches > PROGRAM_COUNT
    assert get_snapshot(kept).counters.detaches == 0
