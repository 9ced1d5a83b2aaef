"""Diagnosis, leak reports, metrics and `watch` for a library's own pool, which stays in charge.

Each library's module has `install()`, which wraps the library's methods in order to record each
checkout in a `Hold`. That takes no lock. A `MirrorRuntime` applies the holds to its state machine
when somebody reads it, so the detectors read it as they read any pool. `install()` wraps the
release first, because another thread may check a connection out meanwhile.
"""
