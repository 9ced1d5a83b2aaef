"""Acquire, release and the maintenance loop, on threads or asyncio."""
