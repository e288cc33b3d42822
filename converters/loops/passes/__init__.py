"""Passes over the loop IR. Each takes a program and gives a new one."""
