"""Alembic migrations. They run whenever the database is opened."""
