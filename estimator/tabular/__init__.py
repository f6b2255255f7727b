"""The canned models for tables. One base class joins feature columns, towers or trees, and a head."""
