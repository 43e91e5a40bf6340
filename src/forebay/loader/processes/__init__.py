"""The child processes that run the user's code under `processes=`, and their messages."""
