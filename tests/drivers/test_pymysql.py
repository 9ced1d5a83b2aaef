import subprocess
import sys

from tests.contract.backends import only

MYSQLDB_PROGRAM = """
import sys
import pymysql

pymysql.install_as_MySQLdb()
import MySQLdb.connections, MySQLdb.cursors
from poolwarden import Pool
from poolwarden.drivers.mysql import pymysql_internals

with Pool(sys.argv[1]) as pool:
    with pool.acquire() as conn:
        conn.cursor().execute("SELECT 1")
    assert pool.snapshot().counters.resets == 0  # an unrecognized cursor would cost one
assert pymysql_internals.OperationalError is pymysql.OperationalError
"""


def test_second_copies_of_modules_under_mysqldb_alias_are_not_used(mysql_url):
    subprocess.run([sys.executable, "-c", MYSQLDB_PROGRAM, mysql_url], check=True, timeout=60)


@only("pymysql")
async def test_socket_timeout_is_restored_on_release(pool):
    async with pool.acquire() as conn:
        conn.raw._read_timeout = 0.01
    assert await pool.value("SELECT sleep(0.05)") == 0
