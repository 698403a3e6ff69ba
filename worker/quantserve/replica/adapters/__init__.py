"""Adapters that come and go while a replica serves."""
