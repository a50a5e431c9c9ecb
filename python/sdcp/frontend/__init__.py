"""Requests as text and messages, for every API. It knows no HTTP and no API's JSON."""
