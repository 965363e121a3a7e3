"""Sockets and timers: runs the sessions on asyncio."""
