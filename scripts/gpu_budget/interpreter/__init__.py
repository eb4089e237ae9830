"""Runs sm_90 machine code (SASS), one block at a time, with numpy arrays over its threads."""
