"""Passes over the loop IR. A pass takes a program and returns a new one."""
