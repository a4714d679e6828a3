"""All that a config settles, before any data is read or any rank joins."""
