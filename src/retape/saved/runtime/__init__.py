"""Doing it: the one owner of saved storages. It records, evicts, replays and verifies."""
