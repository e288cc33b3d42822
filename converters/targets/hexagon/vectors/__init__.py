"""The vectorizer's cost model of HVX, and the printer that turns its loops into C."""
