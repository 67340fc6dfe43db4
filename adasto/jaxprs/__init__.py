"""Jaxprs as data: tracing, taking their constants out, digests, and the cache of compiled code."""
