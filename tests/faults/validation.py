from poolwarden.core.slots import VALIDATION_BYPASS_WINDOW


def expire_validation(pool):
    """Age each connection's last response by the window within which it needs no ping."""
    runtime = pool.raw._runtime
    with runtime.lock:
        for entry in runtime.state_machine.slots:
            entry.last_response_at -= VALIDATION_BYPASS_WINDOW
