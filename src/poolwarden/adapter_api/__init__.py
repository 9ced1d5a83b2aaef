"""The interface between the pool and its adapters and exporters.

| Module | Contents |
|---|---|
| `pools` | Acquire, evict, validate, reconfigure and shut down, given a pool's runtime |
| `checkouts` | Release, invalidate and inspect, given a connection proxy |
| `statistics` | Counters and sizes |
| `extension` | Base classes and helpers for an adapter's own proxies and connection factory |
| `callbacks` | Run a framework's callback on a connection that is being returned |
| `framework_checkouts` | Ping, detach and set up, for a framework that does so itself |
| `session_state` | Save and replay the session state of one owner; uses `postgresql_state` |
| `on_demand_pools` | Pools whose timeout excludes the connect; uses `timer_runtime` |
| `addresses` | A framework's connect call, for a PostgreSQL URL with several addresses |
| `inspection`, `reports` | Read-only access to running pools, for exporters and `watch` |
| `callsites` | Attribution of a checkout to a line of the application |
| `operations` | Defaults, error translation and `lane()` blocks, which all integrations share |

Functions on the hot path are re-exported, because a wrapper would add a call to each checkout.
"""
