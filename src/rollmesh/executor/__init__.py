"""Runs commands and moves files inside an attempt's sandbox. It uses the standard library alone."""
