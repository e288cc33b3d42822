"""Runs conversion jobs: the queue, the job table, the blobs, and the sandboxed child process."""
